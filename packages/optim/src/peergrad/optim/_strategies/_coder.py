"""Gives each tensor of a strategy its codec, and keeps the errors that lossy ones leave."""

from collections.abc import Sequence

from peergrad.averaging import Codec, CodecChoice, ErrorFeedback, TensorInfo
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._tree import at_least_float32
from peergrad.optim._strategy._payload import Slot
from peergrad.utils import UsageError


class Coder:
    """The slots for one kind of tensor that has its parameter's shape."""

    def __init__(self, replica: Replica, choice: CodecChoice, role: str, suffix: str = "") -> None:
        self._slots: dict[int, Slot] = {}
        # The replica's first weights are its parameters.
        for index, (name, parameter) in enumerate(
            zip(replica.weights, replica.parameters, strict=False)
        ):
            shape, dtype = tuple(parameter.shape), at_least_float32(parameter.dtype)
            info = TensorInfo(name=name + suffix, role=role, shape=shape, dtype=dtype)
            codec = choice.codec_for(info)
            if not isinstance(codec, Codec):
                raise UsageError(f"{choice!r}.codec_for must return a Codec, not {codec!r:.80}")
            self._slots[index] = Slot(shape, dtype, codec)

    @property
    def is_lossy(self) -> bool:
        return any(slot.is_lossy for slot in self._slots.values())

    @property
    def is_sparse(self) -> bool:
        return any(slot.codec.is_sparse for slot in self._slots.values())

    def slots(self, indices: Sequence[int]) -> list[Slot]:
        return [self._slots[index] for index in indices]


class Feedbacks:
    """An `ErrorFeedback` for each of the lists of tensors that take turns."""

    def __init__(self, *, is_on: bool, decay: float = 1.0) -> None:
        self._is_on = is_on
        self._decay = decay
        self._by_turn: dict[int, tuple[Sequence[int], ErrorFeedback]] = {}

    def of(self, indices: Sequence[int], *, turn: int = 0, extra: int = 0) -> ErrorFeedback | None:
        """For a tensor of each of these parameters, and `extra` more that get no feedback."""
        if not self._is_on:
            return None
        if turn not in self._by_turn or self._by_turn[turn][0] != indices:
            skip = range(len(indices), len(indices) + extra)
            self._by_turn[turn] = indices, ErrorFeedback(decay=self._decay, skip=skip)
        return self._by_turn[turn][1]

    def forget(self) -> None:
        self._by_turn = {}
