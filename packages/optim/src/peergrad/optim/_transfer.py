"""Sending the state of one step to a peer that lacks it."""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

import torch
from google.protobuf.message import DecodeError

from peergrad.optim._history import History
from peergrad.optim._replica import Replica
from peergrad.optim._state import State, is_state
from peergrad.optim._tree import bytes_of, map_leaves, outline_tensors, split_tensors
from peergrad.optim._wire_pb2 import SnapshotHeader
from peergrad.p2p import AsyncNode, PeerId, Stream
from peergrad.utils import MismatchError, ProtocolError, deadline, deserialize, serialize

MAX_HEADER_BYTES = 16 * 2**20
# What a state can add up to before we look at whether it fits. That check takes no memory.
MAX_DESCRIBED_BYTES = 2**50
# Optimizers keep a few values for each weight, perhaps in a wider dtype.
MAX_STATE_BYTES_A_WEIGHT_BYTE = 64
STATE_ALLOWANCE_BYTES = 2**28
PIECE_BYTES = 2**20
PIECE_SECONDS = 120.0


@dataclass(frozen=True, eq=False)
class Snapshot:
    history: History
    strategy: str
    state: State
    """A copy on the CPU, which nothing else changes."""
    trainable: Sequence[bool] | None = None


def transfer_protocol(run_id: str) -> str:
    return f"/peergrad/state/1/{quote(run_id, safe='')}"


class Donor:
    """Takes a snapshot on request. Downloads of one step at one time share it."""

    def __init__(
        self, node: AsyncNode, history: Callable[[], History], take: Callable[[], Snapshot]
    ) -> None:
        self._offload = node.runtime.offload
        self._history = history
        self._take = take
        self._taking = asyncio.Lock()
        self._in_use: weakref.WeakValueDictionary[History, Snapshot] = weakref.WeakValueDictionary()

    async def send(self, stream: Stream) -> None:
        async with self._taking:
            snapshot = self._in_use.get(self._history()) or await self._offload(self._take)
            self._in_use[snapshot.history] = snapshot
        skeleton, tensors = split_tensors(snapshot.state)
        header = SnapshotHeader(
            history=snapshot.history.to_wire(),
            strategy=snapshot.strategy,
            skeleton=serialize(skeleton),
            trainable=snapshot.trainable,
        )
        await stream.write_message(header.SerializeToString())
        for piece in _pieces(tensors):
            async with deadline(PIECE_SECONDS, "the peer stopped downloading"):
                await stream.write(piece)


async def download(
    node: AsyncNode, donor: PeerId, run_id: str, replica: Replica, strategy: str
) -> Snapshot:
    """Leaves `replica` as it is. A state that would not fit is refused before it is sent."""
    stalled = f"{donor} stopped sending its state"
    with await node.open_stream(donor, transfer_protocol(run_id)) as stream:
        async with deadline(PIECE_SECONDS, stalled):
            history, header, outline = _parse(await stream.read_message(max_bytes=MAX_HEADER_BYTES))
        replica.check_fits(outline, f"the run {run_id!r}")
        if header.strategy != strategy:
            raise MismatchError(
                f"this peer differs from the run {run_id!r}: "
                f"the strategy is {strategy}, not {header.strategy}"
            )
        limit = MAX_STATE_BYTES_A_WEIGHT_BYTE * replica.weight_bytes + STATE_ALLOWANCE_BYTES
        if sum(tensor.nbytes for tensor in split_tensors(outline)[1]) > limit:
            raise ProtocolError(f"the state of {donor} is larger than {limit:,} bytes")
        state = map_leaves(outline, _allocate)
        for piece in _pieces(split_tensors(state)[1]):
            async with deadline(PIECE_SECONDS, stalled):
                await stream.read_into(piece)
    return Snapshot(history, strategy, state, list(header.trainable))


def _parse(data: bytes) -> tuple[History, SnapshotHeader, State]:
    try:
        header = SnapshotHeader.FromString(data)
    except DecodeError:
        raise ProtocolError("a snapshot has a malformed header") from None
    outline = outline_tensors(deserialize(header.skeleton), MAX_DESCRIBED_BYTES)
    if not is_state(outline):
        raise ProtocolError("a snapshot holds something other than a training state")
    return History.from_wire(header.history), header, outline


def _allocate(leaf: object) -> object:
    return torch.empty_like(leaf, device="cpu") if isinstance(leaf, torch.Tensor) else leaf


def _pieces(tensors: list[torch.Tensor]) -> list[memoryview]:
    views = [bytes_of(tensor) for tensor in tensors]
    return [
        view[at : at + PIECE_BYTES] for view in views for at in range(0, len(view), PIECE_BYTES)
    ]
