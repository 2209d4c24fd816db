"""Makes the work of a peer's ranks into the tensors of one peer, which only the first rank gets.

It asks for them a piece at a time, and the others answer until it has finished. Of the errors that
lossy codecs leave, each rank keeps its own shards, and the first keeps those that are not sharded.
"""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import torch

from peergrad.averaging import move
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim._state._pieces import cut_into_pieces
from peergrad.optim._state._shards import gather_piece, is_sharded, spread_from_first
from peergrad.optim._state._tree import at_least_float32
from peergrad.optim.strategy import RoundPlan


class RankPool:
    """All ranks make one for each round. The others then call `serve`, and the first the rest."""

    def __init__(
        self,
        ranks: Ranks,
        replica: Replica,
        plan: RoundPlan,
        own: Sequence[torch.Tensor],
        weight: float | None = None,
    ) -> None:
        """`own` has this rank's part of `RoundInputs.tensors`, and each is taken from it once.

        With a `weight`, the ranks differ in what each of them holds whole, and it is averaged.
        """
        self.is_sharded = replica.is_sharded
        """If so, no device has room for more than a piece of the whole tensors."""
        self._ranks, self._parameters, self._plan = ranks, replica.parameters, plan
        self._own, self._weight = own, weight
        self._needs_others = ranks.count > 1 and (self.is_sharded or weight is not None)

    def tensors(self) -> LazyTensors:
        if not self._needs_others:
            return LazyTensors(len(self._own), self._own.__getitem__, keeps=True)
        indices = islice(cycle(self._plan.parameters), len(self._own))
        pieces = cut_into_pieces(_dense_bytes(self._parameters[index]) for index in indices)
        piece_of = [piece for piece in pieces for _ in piece]
        pooled: dict[int, torch.Tensor] = {}

        def make(position: int) -> torch.Tensor:
            if position not in pooled:
                self._ask("tensors", piece := piece_of[position])
                pooled.update(zip(piece, self._pool(piece), strict=True))
            return pooled.pop(position)

        return LazyTensors(len(self._own), make, keeps=True)

    def gather_errors(self, errors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns the whole of each, by its position in the last collective."""
        if not (sharded := [position for position, each in errors.items() if is_sharded(each)]):
            return errors
        self._ask("old errors", sharded)
        wholes = gather_piece([errors[position] for position in sharded])
        return errors | dict(zip(sharded, wholes, strict=True))

    def spread_errors(self, errors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns what this rank is to keep of each."""
        if not (sharded := [at for at in errors if self._sharded_like(at) is not None]):
            return errors
        self._ask("new errors", sharded)
        return errors | self._spread({position: errors[position] for position in sharded})

    def finish(self) -> None:
        self._ask("nothing more", [])

    def serve(self, errors: dict[int, torch.Tensor]) -> None:
        """`errors` has our shards of them, and is left with the new ones."""
        while self._needs_others:
            match self._ranks.receive():
                case ["tensors", positions]:
                    self._pool(positions)
                case ["old errors", positions]:
                    gather_piece([errors.pop(position) for position in positions])
                case ["new errors", positions]:
                    errors |= self._spread(dict.fromkeys(positions))
                case _:
                    return

    def _ask(self, what: str, positions: Sequence[int]) -> None:
        if self._needs_others:
            self._ranks.send([what, list(positions)])

    def _pool(self, positions: Sequence[int]) -> list[torch.Tensor]:
        own = {position: self._own[position] for position in positions}
        if self._weight is not None:
            count = len(self._plan.parameters)  # The moments come after these, and are the first's.
            whole = [each for at, each in own.items() if at < count and not is_sharded(each)]
            self._ranks.average(whole, self._weight)
        return gather_piece(list(own.values()))

    def _spread(self, errors: Mapping[int, torch.Tensor | None]) -> dict[int, torch.Tensor]:
        """Only the first rank has their values."""
        pairs = []
        for position, error in errors.items():
            like, spec = self._sharded_like(position), self._plan.tensors[position]
            assert like is not None
            if error is None:
                dtype = at_least_float32(spec.dtype)
                pairs.append((like, torch.empty(spec.shape, dtype=dtype, device=like.device)))
            else:
                pairs.append((like, move(error, like.device)))
        return dict(zip(errors, spread_from_first(pairs), strict=True))

    def _sharded_like(self, position: int) -> torch.Tensor | None:
        spec = self._plan.tensors[position]
        like = None if spec.like is None else self._parameters[spec.like]
        return like if like is not None and is_sharded(like) and like.shape == spec.shape else None


def _dense_bytes(parameter: torch.Tensor) -> int:
    return parameter.numel() * at_least_float32(parameter.dtype).itemsize
