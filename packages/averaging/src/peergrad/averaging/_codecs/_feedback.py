"""Error feedback: what a lossy codec drops from our values is added to our next ones."""

from collections.abc import Collection, Mapping, Sequence

import torch

from peergrad.averaging._codecs._codec import working_dtype
from peergrad.utils import UsageError, require_int, require_number


class ErrorFeedback:
    """Pass the same one with the same tensors to each `average`. It suits gradients and updates.

    It changes only when a round that counts our values commits. Errors are carried in proportion
    to the weight, so the weighted sum of what is sent follows that of the values.

    Args:
        decay: What the carried error is multiplied by in each round.
        skip: The indices of tensors to leave alone, such as ones that must stay positive.
    """

    def __init__(self, *, decay: float = 1.0, skip: Collection[int] = ()) -> None:
        self._decay = require_number("decay", decay)
        if self._decay > 1:
            raise UsageError(f"decay must be at most 1, not {decay!r}")
        self._skip = frozenset(require_int("an index in skip", i, minimum=0) for i in skip)
        self._errors: dict[int, torch.Tensor] = {}
        self._weight = 0.0

    @property
    def errors(self) -> Mapping[int, torch.Tensor]:
        """What the last round dropped, by the tensor's index."""
        return dict(self._errors)

    def clear(self) -> None:
        self._errors = {}

    def _require_fit(self, tensors: Sequence[torch.Tensor]) -> None:
        for index, error in self._errors.items():
            if index >= len(tensors) or tensors[index].shape != error.shape:
                raise UsageError(
                    f"tensor {index} is not the one that this ErrorFeedback was last used with; "
                    "keep one for each list of tensors"
                )

    def _corrected(self, index: int, tensor: torch.Tensor, weight: float) -> torch.Tensor:
        tensor = tensor.detach()
        if (error := self._errors.get(index)) is None:
            return tensor
        dtype = working_dtype(tensor.dtype)
        factor = min(self._decay * self._weight / weight, torch.finfo(dtype).max)
        return error.to(tensor.device, dtype).mul(factor).add_(tensor).nan_to_num_()

    def _note(self, index: int, tensor: torch.Tensor, sent: torch.Tensor, weight: float) -> None:
        """For each tensor of a committed round, before `_finish`."""
        if index not in self._skip:
            self._errors[index] = (self._corrected(index, tensor, weight) - sent).nan_to_num_()

    def _finish(self, weight: float) -> None:
        self._weight = weight
