"""The maximum of one chunk of integers or bools."""

from collections.abc import Sequence

import numpy as np
import torch


def maximum(parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Exact, since the values keep their dtype."""
    if out.dtype == torch.bool:
        # Any byte but zero is true, and only 0 and 1 are safe to read as a bool.
        maximum([part.view(torch.uint8) for part in parts], out.view(torch.uint8))
        out.view(torch.uint8).clamp_(max=1)
        return
    largest = out.copy_(parts[0]).numpy()  # torch has no maximum for uint16, uint32 and uint64.
    for part in parts[1:]:
        np.maximum(largest, part.numpy(), out=largest)
