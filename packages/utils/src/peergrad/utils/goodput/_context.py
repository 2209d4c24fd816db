"""Smooths the estimates of the noise, and derives what follows from them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, get_args

from peergrad.utils._arguments import require_int, require_number
from peergrad.utils._errors import UsageError
from peergrad.utils.goodput._norms import Norms, estimate_noise, is_amount
from peergrad.utils.goodput._state import State, encode_state, parse_state

Rule: TypeAlias = Literal["adascale", "adamscale", "linear", "sqrt", "legw"]

_MEMORY_IN_REFERENCE_BATCHES = 100
# However large they are. With fewer, one low estimate of μ can double SGD's learning rate.
_MIN_MEMORY_IN_UPDATES = 20
# A spike in the gradients, or a broken peer, counts for at most this many ordinary observations.
_MAX_OBSERVATION_RATIO = 10
# The first estimates of μ are rough, and a low one would ask for the largest batch.
_OBSERVATIONS_BEFORE_ADAPTING = 5
# The medians of so many pass over a round that waited for a paused peer.
_TIMINGS = 5
_MAX_TARGET_RATIO = 2
_MIN_TARGET_CHANGE = 0.05


@dataclass(frozen=True, kw_only=True)
class Split:
    """Says how a peer's batch is cut into equal micro-batches."""

    micro_batch_size: int
    micro_batches: int


class Context:
    """Estimates the gradients' noise, and says what follows from it. It only calculates.

    Args:
        reference_batch_size: The one that the learning rate and the schedule were tuned for.
        largest_batch_size: The limit of `best_batch_size`. By default, 128 times the reference.
        rule: How `lr_factor` follows the batch.
        warmup_steps: For `"legw"`, the length of its warm-up at the reference batch size.
        memory: About how many of the latest samples the estimates rest on. By default, 100 times
            the reference. It is never under 20 updates.
    """

    def __init__(
        self,
        *,
        reference_batch_size: int,
        largest_batch_size: int | None = None,
        rule: Rule = "adascale",
        warmup_steps: int = 0,
        memory: float | None = None,
    ) -> None:
        self._reference = reference = require_int(
            "reference_batch_size", reference_batch_size, minimum=1
        )
        largest = 128 * reference if largest_batch_size is None else largest_batch_size
        self._largest = require_int("largest_batch_size", largest, minimum=reference)
        if rule not in get_args(Rule):
            raise UsageError(f"rule must be one of {get_args(Rule)}, not {rule!r:.80}")
        self._rule = rule
        self._warmup_steps = require_int("warmup_steps", warmup_steps, minimum=0)
        if self._warmup_steps and rule != "legw":
            raise UsageError("warmup_steps belongs to the rule 'legw'; use a scheduler otherwise")
        memory = _MEMORY_IN_REFERENCE_BATCHES * reference if memory is None else memory
        self._memory = require_number("memory", memory)
        self._state = State(target=reference)

    # Observing. Each method returns whether it has learned anything.

    def observe(
        self, *, batch_size: int, pieces: int, weighted_square_norms: float, mean_square_norm: float
    ) -> bool:
        """Takes one update's `Norms`. It needs two pieces or more, of any sizes."""
        norms = Norms(
            batch_size=batch_size,
            pieces=pieces,
            weighted_square_norms=weighted_square_norms,
            mean_square_norm=mean_square_norm,
        )
        return self.observe_peers([norms])

    def observe_peers(
        self, peers: Sequence[Norms], *, mean_square_norm: float | None = None
    ) -> bool:
        """Takes the norms of each peer's part of one update, and that of their mean if it is known.

        The variance comes from within the peers where it can, since a difference between their
        data is not noise that a larger batch would remove. Otherwise it needs the mean's norm.
        """
        estimate = estimate_noise(peers, mean_square_norm)
        return estimate is not None and self._smooth(*estimate)

    def observe_time(self, *, rate: float, overhead: float) -> bool:
        """Takes the samples a second while computing, and the other seconds of one update."""
        if not (is_amount(rate) and is_amount(overhead) and rate > 0):
            return False
        rates, overheads = self._state.rates, self._state.overheads
        self._state = replace(
            self._state,
            rates=(*rates, float(rate))[-_TIMINGS:],
            overheads=(*overheads, float(overhead))[-_TIMINGS:],
        )
        return True

    # What the noise means.

    @property
    def observations(self) -> int:
        return self._state.observations

    @property
    def variance(self) -> float:
        """This is S, which is 0 until something has been observed."""
        return max(self._state.variance, 0) / (self._state.weight or 1)

    @property
    def square_norm(self) -> float:
        """This is μ, which is 0 until something has been observed."""
        return max(self._state.square_norm, 0) / (self._state.weight or 1)

    @property
    def noise_scale(self) -> float:
        """This is S / μ, the batch size at which a gradient is half noise. It may be infinite."""
        variance, square_norm = self.variance, self.square_norm
        return variance / square_norm if square_norm else math.inf if variance else 0.0

    def gain(self, batch_size: float) -> float:
        """Returns how many steps at the reference batch size one step at this size is worth."""
        scale, noise = self._scale(batch_size), self.noise_scale / self._reference
        if not (self.variance or self.square_norm):
            return min(scale, 1.0)
        return scale if math.isinf(noise) else (noise + 1) / (noise / scale + 1)

    def efficiency(self, batch_size: float) -> float:
        """Returns what a sample is worth at this size, if it is worth 1 at the reference."""
        return self.gain(batch_size) / self._scale(batch_size)

    def lr_factor(self, batch_size: float) -> float:
        """Returns the factor for the scheduled learning rate, for a step on this many samples."""
        scale = self._scale(batch_size)
        warmup = min(self.progress / (self._warmup_steps * scale), 1) if self._warmup_steps else 1
        return {
            "adascale": self.gain(batch_size),
            "adamscale": math.sqrt(self.gain(batch_size)),
            "linear": scale,
            "sqrt": math.sqrt(scale),
            "legw": math.sqrt(scale) * warmup,
        }[self._rule]

    @property
    def progress(self) -> float:
        """All the updates so far are worth this many steps at the reference batch size."""
        return self._state.progress

    def advance(self, batch_size: float) -> None:
        """Counts one update toward `progress`."""
        self._state = replace(self._state, progress=self.progress + self.gain(batch_size))

    # Choosing sizes.

    def goodput(
        self, batch_size: float, *, rate: float, overhead: float, overlap: bool = False
    ) -> float:
        """Returns samples a second times their efficiency. `overlap` hides the overhead."""
        efficiency, forgone = self.efficiency(batch_size), _forgone_samples(rate, overhead)
        spent = max(batch_size, forgone) if overlap else batch_size + forgone
        return rate * batch_size / spent * efficiency

    def best_batch_size(self, *, rate: float, overhead: float, overlap: bool = False) -> int:
        """Returns the size with the most goodput, from the reference to the largest."""
        best = forgone = _forgone_samples(rate, overhead)
        if forgone and not overlap:
            best = math.sqrt(self.noise_scale * forgone)
        return round(min(max(best, self._reference), self._largest))

    @property
    def target(self) -> int:
        """This is the batch size to aim for now. It starts at the reference."""
        return self._state.target

    def update_target(self, *, overlap: bool = False) -> int:
        """Moves `target` toward the best for the observed times, by up to a factor of two."""
        state = self._state
        if state.observations >= _OBSERVATIONS_BEFORE_ADAPTING and state.rates:
            rate, overhead = statistics.median(state.rates), statistics.median(state.overheads)
            best = self.best_batch_size(rate=rate, overhead=overhead, overlap=overlap)
            is_at_a_limit = best in (self._reference, self._largest)
            if is_at_a_limit or abs(best / state.target - 1) > _MIN_TARGET_CHANGE:
                lowest = -(-state.target // _MAX_TARGET_RATIO)
                target = min(max(best, lowest), state.target * _MAX_TARGET_RATIO)
                self._state = replace(state, target=target)
        return self.target

    @staticmethod
    def split(batch_size: float, *, smallest: int = 1, largest: int, pieces: int = 1) -> Split:
        """Returns the fewest equal micro-batches within these sizes that cover a peer's batch.

        There are at least `pieces` of them, unless that would take them under `smallest`.
        """
        samples = math.ceil(require_number("batch_size", batch_size))
        smallest = require_int("smallest", smallest, minimum=1)
        largest = require_int("largest", largest, minimum=smallest)
        count = max(-(-samples // largest), require_int("pieces", pieces, minimum=1))
        size = max(-(-samples // count), smallest)
        return Split(micro_batch_size=size, micro_batches=-(-samples // size))

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        """Returns plain data, without the constructor's arguments, which may differ on loading."""
        return encode_state(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A damaged one raises `UsageError`, and changes nothing."""
        state = parse_state(state_dict)
        self._state = replace(state, target=min(max(state.target, self._reference), self._largest))

    def _scale(self, batch_size: float) -> float:
        return require_number("batch_size", batch_size) / self._reference

    def _smooth(self, batch_size: int, variance: float, square_norm: float) -> bool:
        """The two are averaged apart and unclamped, since one estimate of μ may be negative."""
        state, size = self._state, abs(variance) / batch_size + abs(square_norm)
        if not math.isfinite(size):
            return False
        limit = _MAX_OBSERVATION_RATIO * (self.variance / batch_size + self.square_norm)
        shrink = limit / size if 0 < limit < size else 1
        new = min(batch_size / (self._memory + batch_size), 1 / _MIN_MEMORY_IN_UPDATES)
        self._state = replace(
            state,
            variance=(1 - new) * state.variance + new * shrink * variance,
            square_norm=(1 - new) * state.square_norm + new * shrink * square_norm,
            weight=(1 - new) * state.weight + new,
            observations=state.observations + 1,
        )
        return True


def _forgone_samples(rate: float, overhead: float) -> float:
    return require_number("rate", rate) * require_number("overhead", overhead, allow_zero=True)
