"""Sums, codecs, checks and hashes run on worker threads, so that the loop only moves bytes."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import xxhash

from peergrad.averaging._allreduce._member_tasks import blame
from peergrad.averaging._allreduce._segments import Segment
from peergrad.averaging._tensors._memory import bytes_of
from peergrad.p2p import PeerId
from peergrad.utils import Offload, ProtocolError, outlast_cancellation

T = TypeVar("T")

# Working on this much takes less time than handing it to a thread does.
MAX_BYTES_ON_LOOP = 2**16


async def compute(function: Callable[[], T], nbytes: int, offload: Offload) -> T:
    """A cancellation waits for the thread, since the next attempt uses the same memory."""
    if nbytes <= MAX_BYTES_ON_LOOP:
        return function()
    return await outlast_cancellation(offload(function))


class ResultChecker:
    """Checks and hashes the results that other members send, all that have come in one go."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._digests: defaultdict[PeerId, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self._pending: list[tuple[PeerId, Segment, torch.Tensor]] = []
        self._has_pending = asyncio.Event()

    def add(self, sender: PeerId, segment: Segment, staged: torch.Tensor) -> None:
        self._pending.append((sender, segment, staged))
        self._has_pending.set()

    async def run(self, count: int) -> dict[PeerId, bytes]:
        """Returns the digest of each sender's results, once `count` have been checked in all."""
        while count:
            await self._has_pending.wait()
            self._has_pending.clear()
            batch, self._pending = self._pending, []
            nbytes = sum(staged.nbytes for *_, staged in batch)
            await compute(partial(self._check, batch), nbytes, self._offload)
            count -= len(batch)
        return {sender: digest.digest() for sender, digest in self._digests.items()}

    def _check(self, batch: list[tuple[PeerId, Segment, torch.Tensor]]) -> None:
        for sender, segment, staged in batch:
            try:
                segment.check(staged)
            except ProtocolError as error:
                raise blame(sender, error) from None
            self._digests[sender].update(bytes_of(staged))
