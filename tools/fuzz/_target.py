"""What the fuzzer's bytes mean, and what counts as a finding.

The first byte picks a parser, the next few give the sizes of the pieces in which it gets its input,
and the rest is that input. Any exception but the parser's documented `errors` is a finding, as is
a logged error or a result that depends on the split.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, Generic, TypeVar

from peergrad.p2p.testing import VirtualTimeLoop

T = TypeVar("T")

SIZE_BYTES = 4
_LOOP = VirtualTimeLoop()


@dataclass(frozen=True, kw_only=True)
class Whole(Generic[T]):
    """A parser that gets its input at once. `check` must hold for whatever it accepts."""

    parse: Callable[[bytes], T]
    check: Callable[[bytes, T], bool]
    errors: tuple[type[Exception], ...]
    seeds: Sequence[bytes]

    def accepts(self, data: bytes, sizes: bytes) -> bool:
        try:
            result = self.parse(data)
        except self.errors:
            return False
        assert self.check(data, result), f"{data!r} gave {result!r}"
        return True


@dataclass(frozen=True, kw_only=True)
class Streamed:
    """A parser that gets its input in pieces."""

    parse: Callable[[list[bytes]], Awaitable[object]]
    errors: tuple[type[Exception], ...]
    seeds: Sequence[bytes]

    def accepts(self, data: bytes, sizes: bytes) -> bool:
        whole, in_pieces = self._outcome([data]), self._outcome(list(split(data, sizes)))
        assert whole == in_pieces, f"{whole!r} when whole, but {in_pieces!r} in pieces"
        return whole not in self.errors

    def _outcome(self, pieces: list[bytes]) -> object:
        try:
            return run(self.parse(pieces))
        except self.errors as error:
            return next(kind for kind in self.errors if isinstance(error, kind))


class Target:
    def __init__(self, parsers: Sequence[Whole[Any] | Streamed]) -> None:
        self._parsers = parsers
        # A background task that fails can only log.
        self._errors = BufferingHandler(capacity=2**20)
        self._errors.setLevel(logging.ERROR)
        logging.getLogger().addHandler(self._errors)

    def seeds(self) -> Iterator[bytes]:
        for index, parser in enumerate(self._parsers):
            for seed, sizes in itertools.product(parser.seeds, [b"\0", b"\7"]):
                assert parser.accepts(seed, sizes), f"the seed {seed!r} is no longer valid"
                yield bytes([index]) + sizes * SIZE_BYTES + seed

    def run(self, data: bytes) -> None:
        if len(data) > SIZE_BYTES:
            parser = self._parsers[data[0] % len(self._parsers)]
            parser.accepts(data[1 + SIZE_BYTES :], sizes=data[1 : 1 + SIZE_BYTES])
            assert not self._errors.buffer, self._errors.format(self._errors.buffer[0])


def split(data: bytes, sizes: bytes) -> Iterator[bytes]:
    """Takes `sizes` in turn, over and over. A size of 0 takes all that is left."""
    for size in itertools.cycle(sizes):
        yield data[: size or None]
        if not size or not (data := data[size:]):
            return


def run(work: Awaitable[T]) -> T:
    """Runs `work` on virtual time. It must leave no task behind."""
    try:
        return _LOOP.run_until_complete(work)
    finally:
        assert not (left := asyncio.all_tasks(_LOOP)), f"still running: {left}"
