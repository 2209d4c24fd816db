"""Passes the tensors of an update from the first rank to the others, a piece at a time.

The others start from its *skeleton*, whose tensors are on the meta device and so have no values.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from peergrad.averaging import PackedState
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim._state._pieces import cut_into_pieces
from peergrad.optim._state._shards import assign, is_sharded
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import UNLIMITED_BYTES, tensors_in
from peergrad.utils import map_leaves


def encode_skeleton(tree: Any) -> bytes:
    return PackedState.of(tree).outline


def decode_skeleton(encoded: bytes) -> Any:
    return PackedState.empty(encoded, device="meta", max_bytes=UNLIMITED_BYTES).unpack()


def relayed(tensors: Sequence[torch.Tensor], ranks: Ranks) -> LazyTensors:
    """Returns the first rank's values. All ranks must ask for the same ones in the same order."""
    pieces = cut_into_pieces(each.nbytes for each in tensors)
    piece_of = [piece for piece in pieces for _ in piece]
    held: dict[int, torch.Tensor] = {}

    def make(position: int) -> torch.Tensor:
        if position not in held:
            held.clear()
            for at in piece_of[position]:
                held[at] = tensors[at] if ranks.is_first else _empty_on_host(tensors[at])
            ranks.share({ranks.members[0]: list(held.values())})
        return held[position]

    return LazyTensors(len(tensors), make)


def send_state(state: State, ranks: Ranks) -> None:
    """Meanwhile the other ranks call `receive_state`. Meta and sharded tensors do not travel."""
    if ranks.count == 1:
        return
    tensors = tensors_in(state)
    ranks.send(sent := [i for i, t in enumerate(tensors) if not (t.is_meta or is_sharded(t))])
    for _ in relayed([tensors[position] for position in sent], ranks):
        pass


def receive_state(
    skeleton: State, replica: Replica, ranks: Ranks, strategy: StrategyRunner
) -> State:
    """Returns a state for `replica` to load, with each large tensor placed as its parameter is.

    The weights go straight into the model, and the old moments make room for the new. So call it
    only as part of that load.
    """
    agreed = replica.buffers.agreed
    pairs = zip(replica.weights.items(), skeleton["weights"].values(), strict=True)
    weights = {id(each): weight for (name, weight), each in pairs if name not in agreed}
    placed = skeleton if strategy.manages_memory else skeleton | {"strategy": {}}
    indices = {id(each): index for index, each in _like_parameters(placed, replica)}
    if skeleton["optimizer"]["state"]:
        replica.drop_moments()

    def settle(blank: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if (weight := weights.get(id(blank))) is not None and values.shape == weight.shape:
            assign(weight, values)
            return weight.detach()
        return replica.place(indices[id(blank)], values) if id(blank) in indices else values

    blanks = list(map(tensors_in(skeleton).__getitem__, ranks.receive()))
    settled = dict(zip(map(id, blanks), map(settle, blanks, relayed(blanks, ranks)), strict=True))
    return dict(map_leaves(skeleton, lambda leaf: settled.get(id(leaf), leaf)))


def _like_parameters(state: State, replica: Replica) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields the moments, masters and strategy's tensors that have the shape of their parameter."""
    tables = [state["optimizer"]["state"], state["masters"], *state["strategy"].values()]
    for table in tables:
        for index, entry in table.items() if isinstance(table, dict) else ():
            if type(index) is int and 0 <= index < len(replica.parameters):
                shape = replica.parameters[index].shape
                for each in entry.values() if isinstance(entry, dict) else [entry]:
                    if isinstance(each, torch.Tensor) and each.dim() and each.shape == shape:
                        yield index, each


def _empty_on_host(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")
