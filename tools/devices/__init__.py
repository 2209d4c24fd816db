"""Tests and benchmarks get an accelerator here: the machine's own, or else a stand-in."""

import os

import torch

from tools.devices import standin
from tools.devices.meter import BusMeter

__all__ = ["BusMeter", "choose_device", "standin"]


def choose_device() -> torch.device:
    """With `PEERGRAD_STANDIN=1` it is the stand-in, whatever the machine has.

    That becomes the process's accelerator for good, and must do so before any backward pass.
    """
    if standin.is_installed() or os.environ.get("PEERGRAD_STANDIN") == "1":
        return standin.install()
    if not torch.accelerator.is_available():
        return standin.install()
    return torch.empty(0, device=torch.accelerator.current_accelerator()).device
