"""With error feedback, what a lossy codec drops from our values is added to our next ones."""

from collections.abc import Collection, Mapping, Sequence

import torch

from peergrad.averaging._codecs._bound import working_dtype
from peergrad.utils import UsageError, require_int, require_number


class ErrorFeedback:
    """Adds what a lossy codec drops to the next values. It suits gradients and updates.

    Pass the same one with the same tensors to each `average`.
    It changes only when a round that counts our values commits. Errors are carried in proportion
    to the weight, so the weighted sum of what is sent follows that of the values.

    Args:
        decay: What the carried error is multiplied by in each round.
        skip: The indices of tensors to leave alone, such as ones that must stay positive.
    """

    def __init__(self, *, decay: float = 1.0, skip: Collection[int] = ()) -> None:
        self._decay = require_number("decay", decay, maximum=1)
        if not isinstance(skip, Collection):
            raise UsageError(f"skip must be a collection of indices, not {skip!r:.80}")
        self._skip = frozenset(require_int("an index in skip", i, minimum=0) for i in skip)
        self._carried: dict[int, tuple[torch.Tensor, float]] = {}
        """It has each tensor's error, and the weight that this had."""

    @property
    def errors(self) -> Mapping[int, torch.Tensor]:
        """It holds what the codec last dropped, by the tensor's index."""
        return {index: error for index, (error, _) in self._carried.items()}

    def clear(self) -> None:
        self._carried = {}

    # The averager calls the methods below, and its users do not.

    def require_same_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        for index, error in self.errors.items():
            if index >= len(tensors) or tensors[index].shape != error.shape:
                raise UsageError(
                    f"tensor {index} is not the one that this ErrorFeedback was last used with; "
                    "keep one for each list of tensors"
                )

    def covers_tensor(self, index: int) -> bool:
        return index not in self._skip

    def add_error_to(self, index: int, tensor: torch.Tensor, weight: float) -> torch.Tensor:
        """Returns a contiguous copy of the tensor, with its carried error added."""
        dtype = working_dtype(tensor.dtype)
        if (carried := self._carried.get(index)) is None:
            return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
        error, its_weight = carried
        factor = min(self._decay * its_weight / weight, torch.finfo(dtype).max)
        return error.to(tensor.device, dtype).mul(factor).add_(tensor).nan_to_num_()

    def carry_errors(self, errors: Mapping[int, torch.Tensor], weight: float) -> None:
        """Keeps the errors of a round that committed, in which our values had `weight`."""
        self._carried = self._carried | {index: (error, weight) for index, error in errors.items()}
