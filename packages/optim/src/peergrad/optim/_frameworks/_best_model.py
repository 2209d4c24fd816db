"""Gives all the peers the same best model, for the Trainer's `load_best_model_at_end`.

Each has loaded the best of its own checkpoints. A peer that joined late, or passed over a step,
lacks some of the others' checkpoints, so the one with the best of all sends its weights.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch

from peergrad.averaging import Averager, NoContributorsError, RoundResult
from peergrad.dht import DHT
from peergrad.optim._state._names import named_values
from peergrad.p2p import PeerId

# The others may have their last evaluation and checkpoint still to do.
PATIENCE_SECONDS = 600.0


class BestCheckpoint(NamedTuple):
    """A lower `loss` is better, so it is the negative of a metric that should be high."""

    loss: float
    step: int


class BestModelVote:
    """A peer's first rank makes it when training begins, so that the others know to wait for it."""

    def __init__(self, dht: DHT, run_id: str) -> None:
        self._us = dht.peer_id
        self._averager = Averager(dht, f"best/{run_id}", min_peers=1)

    def agree(self, model: torch.nn.Module, ours: BestCheckpoint | None) -> BestCheckpoint | None:
        """Puts the best weights of all into `model`, and returns whose they are."""
        parameters, buffers = changing_tensors(model)
        finite = [index for index, each in enumerate(buffers) if each.isfinite().all()]
        while True:
            result = self._averager.average(
                [torch.zeros(1)], metadata=ours and list(ours), patience=PATIENCE_SECONDS
            )
            if not (candidates := _candidates_in(result)):
                return None
            winner = min(candidates, key=lambda peer: (candidates[peer], peer))
            steps = [each.step for each in candidates.values()]
            if steps == [candidates[winner].step] * len(result.metadata):
                return candidates[winner]
            with suppress(NoContributorsError):  # The winner has gone, so we vote again.
                self._averager.average(
                    parameters,
                    buffers=buffers,
                    changed=finite if winner == self._us else [],
                    weight=float(winner == self._us),
                    topic=result.id,
                    wait_for=list(result.metadata),
                    patience=PATIENCE_SECONDS,
                )
                return candidates[winner]

    def close(self) -> None:
        self._averager.close()


def changing_tensors(model: torch.nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns the trained parameters, and the buffers that a checkpoint has."""
    saved = set(map(id, named_values(model).values()))
    parameters = [each.detach() for each in model.parameters() if each.requires_grad]
    return parameters, [each for each in model.buffers() if id(each) in saved]


def _candidates_in(result: RoundResult) -> dict[PeerId, BestCheckpoint]:
    candidates = {}
    for peer, metadata in result.metadata.items():
        match metadata:
            case [float(loss), int(step)] if not math.isnan(loss):
                candidates[peer] = BestCheckpoint(loss, step)
    return candidates
