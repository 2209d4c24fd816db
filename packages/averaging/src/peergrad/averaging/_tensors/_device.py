"""These functions know how an accelerator's tensors differ from the CPU's."""

from collections.abc import Sequence

import torch


def record_fences(tensors: Sequence[torch.Tensor]) -> list[torch.Event]:
    """Returns events behind the kernels that the calling thread has queued for their devices.

    Another thread has other streams, so it must wait for these before it reads the tensors.
    """
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    return [
        torch.accelerator.current_stream(device).record_event()
        for device in devices
        if _has_streams(device)
    ]


def needs_pinned_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Tells whether copies of them should go through pinned memory, which is quicker."""
    return any(tensor.is_cuda for tensor in tensors)


def _has_streams(device: torch.device) -> bool:
    # All threads share one stream on MPS. In torch 2.6, asking for an absent accelerator raises.
    if device.type == "mps" or not torch.accelerator.is_available():
        return False
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type
