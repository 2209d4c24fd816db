"""Connects the processes of one peer. With just one, nothing here needs `torch.distributed`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from peergrad.averaging import PackedState
from peergrad.optim._state._tree import UNLIMITED_BYTES
from peergrad.utils import UsageError

# The others wait for as long as the first rank waits for peers. Its death still ends their wait.
TIMEOUT = timedelta(days=20)


class Ranks:
    """All make the same calls in the same order, but the others `receive` for a `send`."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.count, self.index = 1, 0
        if group is None:
            return
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise UsageError(
                "process_group must be a torch.distributed group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {group!r:.80}"
            )
        members = dist.get_process_group_ranks(group)
        self.count, self.index = len(members), members.index(dist.get_rank())
        self._first = members[0]
        # Our own group: the user's may be NCCL, which takes no CPU tensors and gives up in minutes.
        self._group = dist.new_group(
            members,
            timeout=TIMEOUT,
            backend="gloo",
            use_local_synchronization=self.count < dist.get_world_size(),
        )

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def add_up(self, counts: Sequence[int]) -> list[int]:
        if self.count == 1:
            return list(counts)
        totals = torch.tensor(counts, dtype=torch.int64, device="cpu")
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def average(self, tensor: torch.Tensor) -> None:
        """Averages it in place. Only the first rank is left with the mean."""
        if self.count > 1:
            dist.reduce(tensor.div_(self.count), self._first, group=self._group)

    def send(self, tree: Any) -> None:
        """Sends it from the first rank to the others."""
        if self.count > 1:
            packed = PackedState.of(tree)
            self._transfer(memoryview(bytearray(len(packed.outline).to_bytes(8))))
            self._transfer(memoryview(bytearray(packed.outline)))
            for memory in packed.raw():
                self._transfer(memory)

    def receive(self) -> Any:
        self._transfer(memoryview(size := bytearray(8)))
        self._transfer(memoryview(outline := bytearray(int.from_bytes(size))))
        packed = PackedState.empty(bytes(outline), max_bytes=UNLIMITED_BYTES)
        for memory in packed.raw():
            self._transfer(memory)
        return packed.unpack()

    def broadcast(self, tree: Any) -> Any:
        """Returns the first rank's `tree`."""
        if not self.is_first:
            return self.receive()
        self.send(tree)
        return tree

    def _transfer(self, memory: memoryview) -> None:
        if memory.nbytes:
            tensor = torch.frombuffer(memory, dtype=torch.uint8)
            dist.broadcast(tensor, self._first, group=self._group)
