"""Describes an error on one rank, so that the others can raise it too."""

import traceback
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from peergrad import utils
from peergrad.averaging import NoContributorsError, is_out_of_memory

# The others raise the first of these that fits the error.
_TYPES: list[type[BaseException]] = [
    NoContributorsError,
    utils.MismatchError,
    utils.ClosedError,
    utils.UsageError,
    utils.NetworkError,
    utils.PeerError,
    KeyboardInterrupt,
    torch.OutOfMemoryError,
    RuntimeError,
]


class RankFailure(NamedTuple):
    """This is what the ranks tell each other of an error."""

    kind: type[BaseException]
    message: str
    origin: str = ""
    """It names the line of code that raised it, and the state that it left. An error that may come
    at any moment, like Ctrl-C, has none."""

    @classmethod
    def of(cls, error: BaseException, rank: int, state: bytes = b"") -> Self:
        kind = next((each for each in _TYPES if isinstance(error, each)), RuntimeError)
        kind = torch.OutOfMemoryError if is_out_of_memory(error) else kind
        name, origin = type(error).__name__, ""
        if isinstance(error, Exception):
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            origin = f"{name} in {frame.f_code.co_qualname}:{line}, leaving {state.hex()}"
        return cls(kind, f"rank {rank} raised {name}: {error}".removesuffix(": "), origin)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """The message may have been cut short."""
        kind, _, text = data.decode(errors="ignore").partition("\n")
        origin, _, message = text.partition("\n")
        return cls(_TYPES[int(kind)], message, origin)

    def encode(self) -> bytes:
        text = f"{_TYPES.index(self.kind)}\n{self.origin}\n{self.message}"
        return text.encode(errors="backslashreplace")

    def error(self) -> BaseException:
        return self.kind(self.message)


def name_ranks(ranks: Sequence[int], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(f"rank {each}" for each in ranks)
