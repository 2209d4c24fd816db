"""Two bits stand for a value: the higher is its sign, and the lower picks one of two magnitudes."""

import torch


def fit_levels(
    magnitudes: torch.Tensor, where: torch.Tensor, *, steps: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's low and high level, and which of its magnitudes take the high one.

    This is Lloyd's algorithm, from a split at the mean. Each level is the mean of the magnitudes
    that take it, so the error is never larger than the values, and error feedback is stable.
    """
    peaks = magnitudes.amax(1, keepdim=True)
    parts = magnitudes / torch.where(peaks > 0, peaks, 1)  # Then no sum overflows.
    threshold = _mean(parts, where)
    for _ in range(steps):
        is_high = parts > threshold
        low, high = _mean(parts, where & ~is_high), _mean(parts, is_high)
        threshold = (low + high.maximum(low)) / 2
    return torch.cat([low, high], dim=1) * peaks, is_high


def signed_levels(levels: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return torch.cat([levels, -levels], dim=1).gather(1, codes)


def _mean(values: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    return (values * where).sum(1, keepdim=True) / where.sum(1, keepdim=True).clamp_(min=1)
