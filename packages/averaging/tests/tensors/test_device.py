"""Fences are recorded for the accelerator's tensors. The meta device stands in for one."""

from types import SimpleNamespace

import pytest
import torch

from peergrad.averaging._tensors._device import record_fences

TENSORS = [torch.ones(1), torch.ones(1, device="meta"), torch.ones(2, device="meta")]


@pytest.mark.parametrize(("accelerator", "count"), [("meta", 1), ("cuda", 0), (None, 0)])
def test_each_device_of_the_accelerator_gets_one_fence(monkeypatch, accelerator, count):
    stand_in = SimpleNamespace(
        is_available=lambda: accelerator is not None,
        current_accelerator=lambda: torch.device(accelerator),  # With none, torch 2.6 raises too.
        current_stream=lambda device: SimpleNamespace(record_event=lambda: device),
    )
    monkeypatch.setattr(torch, "accelerator", stand_in)
    assert record_fences(TENSORS) == [torch.device("meta")] * count
