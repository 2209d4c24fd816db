"""`RemoteMixtureOfExperts` has the gate, and other peers have the experts."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from peergrad.averaging import CodecChoice, move
from peergrad.dht import DHT
from peergrad.remote._calling._caller import Answered, Call, Caller, is_finite, run_eagerly
from peergrad.remote._errors import TooFewExpertsError
from peergrad.remote._experts._beam_search import NO_CELL, Prefix, find_best_cells, unflatten
from peergrad.utils import (
    DeadlineError,
    NetworkError,
    PeergradError,
    ProtocolError,
    UsageError,
    require_flag,
    require_int,
    require_name,
    require_number,
)

logger = logging.getLogger("peergrad.remote")

CPU = torch.device("cpu")
MAX_CELLS = 2**40
# A routing that finds more experts to be dead or broken is progress, and does not count.
MAX_ROUTINGS = 3
POLL_SECONDS = 0.25
QUIET_SECONDS = 60.0
MAX_REASONS_SHOWN = 3


@dataclass(frozen=True)
class _Assignment:
    """Says which tokens go to one expert."""

    cell: int
    tokens: torch.Tensor


class RemoteMixtureOfExperts(nn.Module):
    """Sends each token to its best `k` live experts, and returns the weighted sum of their answers.

    Servers name their experts `prefix.3.12`, with a number for each axis of the grid. An expert
    takes `[tokens, in_features]`, and returns one tensor with a row for each. The layer takes any
    dimensions in front of the features.

    Args:
        grid_size: The size of each axis. `gate` scores every number of every axis, and an expert's
            score is the sum of those in its name. Cells may be empty.
        k_min: The answers that each token needs. If it lacks them, the batch is routed again
            around the experts that have failed, and at last raises `TooFewExpertsError`.
        backward_k_min: The same for the backward pass, by default `k_min`. With 0 it never raises,
            and an expert that is lost adds nothing to the gradient of the inputs.
        normalize: Whether the weights are a softmax over the experts that answered, or over the
            whole grid. The second is the default for `k=1`, which gives Switch's routing.
        timeout: The seconds that the experts have to answer.
        patience: The seconds to wait while fewer than `k_min` experts are alive.
    """

    balancing_loss: torch.Tensor | None
    """Switch's loss for the last batch. It is 1 if that was spread evenly over the whole grid."""

    def __init__(
        self,
        dht: DHT,
        prefix: str,
        *,
        in_features: int,
        grid_size: Sequence[int],
        k: int,
        k_min: int = 1,
        backward_k_min: int | None = None,
        normalize: bool | None = None,
        codec: str | CodecChoice = "none",
        timeout: float = 30.0,
        patience: float = 30.0,
    ) -> None:
        super().__init__()
        self.prefix, self.grid_size = require_name("prefix", prefix), _require_grid(grid_size)
        self.k = require_int("k", k, minimum=1, maximum=math.prod(self.grid_size))
        self.k_min = require_int("k_min", k_min, minimum=1, maximum=k)
        given = k_min if backward_k_min is None else backward_k_min
        self.backward_k_min = require_int("backward_k_min", given, minimum=0, maximum=k_min)
        self.normalize = k > 1 if normalize is None else require_flag("normalize", normalize)
        in_features = require_int("in_features", in_features, minimum=1)
        self.gate = nn.Linear(in_features, sum(self.grid_size), bias=False)
        self.balancing_loss = None
        self._patience = require_number("patience", patience, allow_zero=True)
        timeout = require_number("timeout", timeout)
        self._caller = Caller(dht, codec, timeout=timeout, patience=0, refuses_nan=True)
        self._warned_at = -math.inf

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return run_eagerly(self._mix, inputs)

    def _mix(self, inputs: torch.Tensor) -> torch.Tensor:
        if not isinstance(inputs, torch.Tensor) or inputs.shape[-1:] != (self.gate.in_features,):
            found = (
                list(inputs.shape) if isinstance(inputs, torch.Tensor) else type(inputs).__name__
            )
            raise UsageError(f"the mixture takes [..., {self.gate.in_features}], not {found}")
        tokens = inputs.reshape(-1, inputs.shape[-1])
        logits = self.gate(tokens)
        if not len(tokens):
            self.balancing_loss = logits.sum()
            return inputs
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scores = [each.log_softmax(1) for each in logits.split_with_sizes(self.grid_size, 1)]
        routes, passes = self._call_experts(tokens, [move(each.detach(), CPU) for each in scores])
        on_losses = partial(self._check_backward, routes, len(tokens))
        outputs = self._join(routes, self._caller.attach(passes, on_losses))
        rows = move(torch.cat([each.tokens for each in routes]), tokens.device)
        weights, self.balancing_loss = self._weigh(scores, routes, rows)
        weighted = outputs * weights.to(outputs.dtype).view(-1, *[1] * (outputs.dim() - 1))
        mixed = weighted.new_zeros(len(tokens), *outputs.shape[1:]).index_add(0, rows, weighted)
        return mixed.view(*inputs.shape[:-1], *outputs.shape[1:])

    def extra_repr(self) -> str:
        return f"{self.prefix!r}, grid_size={self.grid_size}, k={self.k}, k_min={self.k_min}"

    def __getstate__(self) -> dict[str, Any]:
        """A tensor inside a graph cannot be copied."""
        return vars(self) | {"balancing_loss": None}

    def _call_experts(
        self, tokens: torch.Tensor, scores: list[torch.Tensor]
    ) -> tuple[list[_Assignment], list[Answered]]:
        """Returns the routes that were answered, which give each token at least `k_min`."""
        failures: dict[int, PeergradError] = {}
        routings = 0
        while routings < MAX_ROUTINGS:
            known = set(failures)
            routes = _routes_of(self._choose(scores, failures))
            rows = move(torch.cat([each.tokens for each in routes]), tokens.device)
            pieces = tokens.index_select(0, rows).split_with_sizes(
                [len(each.tokens) for each in routes]
            )
            calls = [
                Call(self._name_of(route.cell), [piece], {})
                for route, piece in zip(routes, pieces, strict=True)
            ]
            outcomes = self._caller.forward(calls, training=self.training)
            answered, passes = [], []
            for route, outcome in zip(routes, map(_check_answer, calls, outcomes), strict=True):
                if isinstance(outcome, Answered):
                    answered.append(route)
                    passes.append(outcome)
                else:
                    failures[route.cell] = outcome
            if (fewest := _fewest_answers(answered, len(tokens))) >= self.k_min:
                self._warn("forward", failures.values())
                return answered, passes
            new = (error for cell, error in failures.items() if cell not in known)
            routings += all(isinstance(each, DeadlineError) for each in new)
        raise TooFewExpertsError(
            f"a token has {fewest} answers from the experts of {self.prefix!r}, and k_min is "
            f"{self.k_min}: {_describe(failures.values())}"
        )

    def _choose(
        self, scores: list[torch.Tensor], failures: dict[int, PeergradError]
    ) -> torch.Tensor:
        """Waits until enough experts are alive, unless those that are have failed by themselves."""
        failed = {unflatten(cell, self.grid_size): error for cell, error in failures.items()}
        broken = [cell for cell, error in failed.items() if not isinstance(error, NetworkError)]
        give_up_at, is_urgent = time.monotonic() + self._patience, False
        while True:
            cells = self._search(scores, broken if is_urgent else failed, is_urgent=is_urgent)
            if (alive := int((cells[0] != NO_CELL).sum())) >= self.k_min:
                return cells
            if broken or time.monotonic() >= give_up_at:
                cause = _describe(failures.values()) or self._caller.run(
                    self._caller.client.describe_names(self._name_of(0))
                )
                raise TooFewExpertsError(
                    f"{alive} experts of {self.prefix!r} answer in the grid {self.grid_size}, "
                    f"and k_min is {self.k_min}: {cause}"
                )
            time.sleep(POLL_SECONDS)
            is_urgent = True

    def _search(
        self, scores: list[torch.Tensor], barred: Collection[Prefix], *, is_urgent: bool
    ) -> torch.Tensor:
        search = find_best_cells(scores, self.k)
        try:
            prefixes = next(search)
            while True:
                names = [".".join([self.prefix, *map(str, each)]) for each in prefixes]
                live = self._caller.run(
                    self._caller.client.live_children(names, is_urgent=is_urgent)
                )
                for prefix, numbers in zip(prefixes, live, strict=True):
                    numbers -= {cell[-1] for cell in barred if cell[:-1] == prefix}
                prefixes = search.send(live)
        except StopIteration as end:
            cells: torch.Tensor = end.value
            return cells

    def _join(self, routes: Sequence[_Assignment], outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        for route, each in zip(routes, outputs, strict=True):
            if each.shape[1:] != outputs[0].shape[1:]:
                raise UsageError(
                    f"{self._name_of(route.cell)!r} returns rows of {list(each.shape[1:])}, and "
                    f"{self._name_of(routes[0].cell)!r} rows of {list(outputs[0].shape[1:])}"
                )
        return torch.cat(list(outputs))

    def _weigh(
        self, scores: Sequence[torch.Tensor], routes: Sequence[_Assignment], rows: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the weight of each answered row, and the balancing loss."""
        device = rows.device
        cells = [unflatten(each.cell, self.grid_size) for each in routes]
        numbers = move(torch.tensor(cells, device=CPU), device)
        # It has a column for each expert that has answered.
        log_chances = torch.stack([s[:, numbers[:, axis]] for axis, s in enumerate(scores)]).sum(0)
        counts = torch.tensor([len(each.tokens) for each in routes], device=CPU)
        columns = move(torch.repeat_interleave(counts), device)
        shares = move(counts / len(rows), device)
        loss = math.prod(self.grid_size) * (shares * log_chances.exp().mean(0)).sum()
        if self.normalize:
            barred = torch.full_like(log_chances, -torch.inf)
            barred[rows, columns] = 0
            return (log_chances + barred).softmax(1)[rows, columns], loss
        return log_chances[rows, columns].exp(), loss

    def _check_backward(
        self, routes: Sequence[_Assignment], tokens: int, losses: dict[int, PeergradError]
    ) -> None:
        answered = [each for index, each in enumerate(routes) if index not in losses]
        if (fewest := _fewest_answers(answered, tokens)) < self.backward_k_min:
            raise TooFewExpertsError(
                f"a token has {fewest} gradients from the experts of {self.prefix!r}, and "
                f"backward_k_min is {self.backward_k_min}: {_describe(losses.values())}"
            )
        self._warn("backward", losses.values())

    def _warn(self, direction: str, errors: Collection[PeergradError]) -> None:
        if errors and time.monotonic() - self._warned_at >= QUIET_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "a %s pass goes on without %d of its experts: %r",
                direction,
                len(errors),
                _describe(errors),
            )

    def _name_of(self, cell: int) -> str:
        return ".".join([self.prefix, *map(str, unflatten(cell, self.grid_size))])


def _require_grid(sizes: object) -> tuple[int, ...]:
    if not isinstance(sizes, list | tuple) or not sizes:
        raise UsageError(
            f"grid_size must list a size for each axis, as (16, 16), not {sizes!r:.80}"
        )
    grid = tuple(require_int("a size in grid_size", each, minimum=1) for each in sizes)
    require_int("the number of cells in the grid", math.prod(grid), minimum=1, maximum=MAX_CELLS)
    return grid


def _routes_of(cells: torch.Tensor) -> list[_Assignment]:
    ordered, places = cells.flatten().sort(stable=True)
    distinct, counts = torch.unique_consecutive(ordered, return_counts=True)
    tokens = (places // cells.shape[1]).split_with_sizes(counts.tolist())
    return [
        _Assignment(*each) for each in zip(distinct.tolist(), tokens, strict=True) if each[0] >= 0
    ]


def _check_answer(call: Call, outcome: Answered | PeergradError) -> Answered | PeergradError:
    """A broken expert counts as one that has not answered."""
    if isinstance(outcome, PeergradError):
        return outcome
    [tokens], outputs = call.arguments, outcome.outputs
    is_float = isinstance(outputs, torch.Tensor) and outputs.is_floating_point()
    if not is_float or outputs.shape[:1] != tokens.shape[:1]:
        return ProtocolError(
            f"{call.name!r} must return one float tensor with a row for each token"
        )
    if not is_finite(outputs) and not is_finite(outputs[tokens.isfinite().all(1)]):
        return ProtocolError(f"{call.name!r} has answered finite tokens with NaN or infinity")
    return outcome


def _fewest_answers(routes: Sequence[_Assignment], tokens: int) -> int:
    if not routes:
        return 0
    return int(torch.cat([each.tokens for each in routes]).bincount(minlength=tokens).min())


def _describe(errors: Collection[PeergradError]) -> str:
    return "; ".join(map(str, list(errors)[:MAX_REASONS_SHOWN]))
