"""Connects the processes of one peer. With just one, nothing here needs `torch.distributed`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from peergrad.averaging import PackedState
from peergrad.optim._replica._rank_channel import MAX_PAYLOAD_BYTES, RankChannel
from peergrad.optim._replica._rank_group import RankGroup
from peergrad.optim._state._pieces import Bundle, cut_into_pieces
from peergrad.optim._state._shards import Parts, calling_ranks
from peergrad.optim._state._tree import UNLIMITED_BYTES
from peergrad.utils import UsageError

_INLINE, _FOLLOWS = b"i", b"f"
_CPU = torch.device("cpu")


class Ranks:
    """All make the same calls in the same order, but the others `receive` for a `send`.

    They do so inside `call`. Each method raises if another rank has failed there, has come to
    another method, or has gone.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.count, self.index = 1, 0
        if group is None:
            return
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise UsageError(
                "process_group must be a torch.distributed group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {group!r:.80}"
            )
        self.members = dist.get_process_group_ranks(group)
        self.count, self.index = len(self.members), self.members.index(dist.get_rank())
        if self.count > 1:
            self._group = RankGroup(group)
            self._channel = RankChannel(self._group)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_in_call(self) -> bool:
        return calling_ranks.get() is self

    @property
    def is_cut_off(self) -> bool:
        """If so, some rank has closed or gone, and no call can succeed any more."""
        return self.count > 1 and self._group.end is not None

    @property
    def has_failed(self) -> bool:
        """If so, we have learned that another rank has failed in this call, or has gone."""
        return self.is_cut_off or (self.count > 1 and self._channel.has_failed)

    @property
    def failed_alike(self) -> bool:
        """If so, all ranks raised the latest error themselves, at the same point of the call."""
        return self.count == 1 or self._channel.failed_alike

    @contextmanager
    def call(self, name: str, state: Callable[[], bytes] = bytes) -> Iterator[None]:
        """An error that leaves the outermost such block is raised on all ranks.

        They have `failed_alike` only if it has also left them with the same `state`.
        """
        if self.count == 1 or self.is_in_call:
            yield
            return
        outer = calling_ranks.get()
        with self._channel.call(name, state):
            try:
                calling_ranks.set(self)
                yield
            finally:
                calling_ranks.set(outer)

    def close(self, reason: str = "has closed its Optimizer", *, lingers: bool = True) -> None:
        if self.count > 1:
            self._channel.close(reason, lingers=lingers)

    def barrier(self, point: str) -> None:
        if self.count > 1:
            self._channel.exchange(point)

    def committed(self, action: str) -> AbstractContextManager[None]:
        """All ranks run the block or none does, so it may hold a collective of another group."""
        return self._channel.committed(action) if self.count > 1 else nullcontext()

    def collect(self, action: str, value: bytes) -> list[bytes]:
        """Returns each rank's `value`, which must be short."""
        return self._channel.exchange(action, value) if self.count > 1 else [value]

    def add_up(self, counts: Sequence[int]) -> list[int]:
        if self.count == 1:
            return list(counts)
        return self.total(torch.tensor(counts, dtype=torch.int64, device="cpu")).tolist()

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Returns their sums over all ranks. They must be on the CPU, and it may overwrite them."""
        action, ours = (
            f"a sum of {values.numel()} values of {values.dtype}",
            values.detach().numpy(),
        )
        if ours.nbytes > MAX_PAYLOAD_BYTES:
            self._channel.transfer(action, [lambda gloo: gloo.allreduce([values])])
            return values
        rows = [np.frombuffer(each, ours.dtype) for each in self.collect(action, ours.tobytes())]
        with np.errstate(all="ignore"):  # The callers look for sums that are not finite.
            return torch.from_numpy(np.sum(rows, axis=0).reshape(ours.shape))

    def average(self, tensors: Sequence[torch.Tensor], weight: float) -> None:
        """Leaves the first rank's with their means. The weights of all ranks must average 1."""
        for dtype in dict.fromkeys(each.dtype for each in tensors if each.numel()):
            bundle = Bundle([each for each in tensors if each.dtype == dtype], _CPU)
            bundle.pack()
            values = bundle.buffer.view(dtype).mul_(weight / self.count)
            action = f"a mean of {len(values)} values of {dtype}"
            self._channel.transfer(action, [partial(_reduce, values)])
            if self.is_first:
                bundle.unpack()

    def share(self, parts: Parts) -> None:
        """Fills the tensors, wherever they are, with their values on the rank that has them."""
        bundles = {self.members.index(rank): Bundle(each, _CPU) for rank, each in parts.items()}
        if self.index in bundles:
            bundles[self.index].pack()
        filled = {root: each.buffer for root, each in bundles.items() if len(each.buffer)}
        self._channel.transfer(
            f"a broadcast of {sum(map(len, filled.values()))} bytes",
            [partial(_broadcast, buffer, root) for root, buffer in filled.items()],
        )
        for root in bundles.keys() - {self.index}:
            bundles[root].unpack()

    def send(self, tree: Any) -> None:
        """Sends it from the first rank to the others."""
        if self.count == 1:
            return
        packed = PackedState.of(tree)
        outline, memories = packed.outline, list(packed.raw())
        if len(outline) < MAX_PAYLOAD_BYTES:
            self.collect("a broadcast", _INLINE + outline)
        else:
            self.collect("a broadcast", _FOLLOWS + len(outline).to_bytes(8))
            self._transfer([memoryview(bytearray(outline))])
        self._transfer(memories)

    def receive(self) -> Any:
        payload = self.collect("a broadcast", b"")[0]
        outline: bytes | bytearray = payload[1:]
        if payload.startswith(_FOLLOWS):
            outline = bytearray(int.from_bytes(outline))
            self._transfer([memoryview(outline)])
        packed = PackedState.empty(bytes(outline), max_bytes=UNLIMITED_BYTES)
        self._transfer(packed.raw())
        return packed.unpack()

    def broadcast(self, tree: Any) -> Any:
        """Returns the first rank's `tree`."""
        if not self.is_first:
            return self.receive()
        self.send(tree)
        return tree

    def _transfer(self, memories: Iterable[memoryview]) -> None:
        parts = [torch.frombuffer(each, dtype=torch.uint8) for each in memories if each.nbytes]
        for piece in cut_into_pieces(map(len, parts)):
            self.share({self.members[0]: [parts[position] for position in piece]})


def _broadcast(buffer: torch.Tensor, root: int, gloo: Any) -> Any:
    return gloo.broadcast(buffer, root)


def _reduce(values: torch.Tensor, gloo: Any) -> Any:
    return gloo.reduce(values, 0)
