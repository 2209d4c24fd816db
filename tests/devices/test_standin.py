"""The stand-in must fail the programs that a GPU would, or the other device tests show nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tools.devices import BusMeter

pytestmark = pytest.mark.devices


def test_another_stream_reads_old_values_unless_it_is_fenced(device, standin):
    values = torch.zeros(3).to(device).add_(1)
    event = torch.accelerator.current_stream().record_event()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(values.tolist).result() == [0] * 3
        thread.submit(lambda: torch.accelerator.current_stream().wait_event(event)).result()
        assert thread.submit(values.tolist).result() == [1] * 3


def test_a_queued_copy_uses_pinned_memory_only_when_it_runs(device, standin):
    pinned, values = torch.ones(2).pin_memory(), torch.empty(2, device=device)
    values.copy_(pinned, non_blocking=True)
    pinned.fill_(2)
    pinned.copy_(values * 3, non_blocking=True)
    waits = standin.waits()
    assert pinned.tolist() == [2, 2]
    torch.accelerator.synchronize()
    assert (pinned.tolist(), standin.waits()) == ([6, 6], waits + 1)


def test_a_conversion_waits_its_turn_in_inference_mode_too(device, standin):
    with torch.inference_mode():
        values = torch.arange(4.0).to(device).add(1).view(2, 2)
        converted, reshaped = values.long(), values.t().reshape(-1)
    assert (converted.tolist(), reshaped.tolist()) == ([[1, 2], [3, 4]], [1, 3, 2, 4])


def test_it_refuses_what_a_device_may(device, standin):
    values = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(2)
    with standin.having(has_float64=False), pytest.raises(TypeError, match="float64"):
        values.double()
    with standin.having(only_thread=threading.Thread()), pytest.raises(SystemError):
        values.add_(1)
    standin.Memory.limit = standin.Memory.used + 100
    held = torch.empty(20, device=device)[:1]
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(20, device=device)
    del held
    torch.empty(20, device=device)


def test_the_meter_counts_each_way_of_crossing(device):
    with BusMeter() as meter:
        values = torch.ones(10).to(device)
        values[:5].copy_(torch.ones(5))
        values[:2].cpu(), values.sum().item(), torch.empty(3).copy_(values[:3])
    assert (meter.to_device, meter.to_host, meter.blocking) == (60, 24, 84)
