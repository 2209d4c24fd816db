"""Tells the weights that a step left from those that the user has put in the model since.

Each step ends with a *seal*: the fingerprints of the weights. A peer compares its weights only with
its own seal, so rounding on other hardware is never an edit. It does so once before each step, and
whenever it gives its state away. Trained weights are compared whole, and frozen ones a slice a step
unless they have changed of late. Under local steps, the anchors need no watching.

An edit that is still there at the next step is *open*, until a round accepts it or the peer loads
another state. Weights whose edits are accepted are likely to be edited again, so the seal then has
copies of them, from which the agreed state can be given at any time.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from peergrad.optim._edits._vote import EditVote, digest_of_indices
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._fingerprints import abridge, fingerprints, not_finite, slice_of
from peergrad.optim._state._names import list_names
from peergrad.optim._state._shards import assign, is_sharded
from peergrad.optim._state._tree import copy_to_cpu, layout_of
from peergrad.utils import UsageError

# A weight counts as one that is often edited for this many steps after an edit.
HABIT_STEPS = 100
# Copies of edited weights may take this much, or twice the trained weights if that is more.
COPY_ALLOWANCE_BYTES = 2**28


class EditedError(UsageError):
    """The model does not hold the state that the last step left. `cause` completes "since"."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the state of the last step cannot be given, since {cause}; undo any edit to the bit, "
            "which unmerging an adapter does not, or make it in `on_step`, or take a step first"
        )
        self.cause = cause


def awaiting_vote(names: Collection[str]) -> str:
    return f"the other peers have yet to accept an edit of {list_names(sorted(names))}"


@dataclass(frozen=True)
class Seal:
    """It stands for the weights that one step left, by name."""

    fingerprints: Mapping[str, bytes] = field(default_factory=dict)
    copies: dict[str, torch.Tensor] = field(default_factory=dict)
    open_edits: frozenset[str] = frozenset()
    """The step was taken on top of these, before a round could vote on them."""


class EditWatch:
    """All ranks make the same calls. A snapshot's thread may use `seal` and what gives it away."""

    def __init__(self, replica: Replica, loop: InnerLoop, ranks: Ranks) -> None:
        self._replica = replica
        self._loop = loop
        self._ranks = ranks
        self._changed_at: dict[str, int] = {}
        self._accepted_at: dict[str, int] = {}
        self._ever_trainable: set[str] = set()
        self.compares_all = False
        """With `on_step`, a slice could not tell its edits of a frozen weight from later ones."""
        self._layouts = {name: layout_of(replica.weights[name]) for name in self._indices()}
        self.reset(step=0)

    @property
    def fault(self) -> str | None:
        """It says why we cannot go on from these weights, if we cannot."""
        if self.spoilt:
            return f"there are NaNs or infinities in {list_names(self.spoilt)}"
        if self._is_rejected and self.edits:
            return f"{list_names(self.edits)} changed outside step(), and not as on most peers"
        return None

    # Each step ends with a seal.

    def reset(self, *, step: int, open_edits: Mapping[str, bytes] | None = None) -> None:
        """Takes the present weights for the run's, after a load. It asks nothing of other ranks."""
        self._step, self._is_rejected, self._is_new = step, False, True
        self.edits = dict(open_edits or {})
        """It has a short fingerprint of each weight from before its open edit."""
        self._has_inherited = bool(self.edits)
        self._voted: dict[str, bytes] = {}
        self._suspects: frozenset[str] = frozenset()
        self._seen: dict[str, bytes] = {}
        """The weights had these fingerprints when we last looked."""
        self._finite: set[str] = set()
        self.spoilt: list[str] = []
        """These weights were finite, and no longer are."""
        self.close_step(step, stepped=())

    def close_step(self, step: int, *, stepped: Iterable[int]) -> None:
        """Seals the weights, with all that has changed since `look`. It asks nothing of others."""
        self._step, indices, anchored = step, self._indices(), set(self._loop.anchored())
        names = [name for name, index in indices.items() if index not in anchored]
        whole = self._compared_whole(stepped) | (set(names) - self._seen.keys())
        changes = self._changes(name for name in names if name in whole)
        trained = set(stepped) | anchored
        for name in changes.keys() & self._seen.keys():
            if indices[name] not in trained:
                self._changed_at[name] = step
        # A weight that we first see with infinities, such as a mask, may keep them.
        unbounded, new = self._not_finite(changes), changes.keys() - self._seen.keys()
        self._finite = (self._finite - new) | (new - unbounded)
        self.spoilt = [name for name in names if name in unbounded and name in self._finite]
        self._seen = {name: changes.get(name, self._seen.get(name, b"")) for name in names}
        self.edits = {name: each for name, each in self.edits.items() if name in self._seen}
        self.seal = Seal(self._seen, self._copy(self._habits()), frozenset(self.edits))
        self._unchecked: set[str] | None = set(names) - whole
        """These have not been compared whole. It is None once the user's code has run again."""

    def note_user_code(self) -> None:
        self._unchecked = None

    # Before the next, we look for edits.

    def look(self, stepped: Iterable[int] = ()) -> None:
        """Call it before these parameters are stepped. It brings `edits` and `fault` up to date."""
        whole, unchecked = self._compared_whole(stepped), self._unchecked
        if unchecked is None:
            unchecked = set(self._seen)
            if self._changed_slices(unchecked - whole):  # An edit of one is seldom the only one.
                whole = unchecked
        names = (name for name in self._seen if name in whole and name in unchecked)
        changes = self._same_on_all_ranks(self._changes(names))
        self._unchecked = unchecked - whole
        self._suspects = frozenset()
        for name in changes:
            self.edits.setdefault(name, abridge(self._seen[name]))
            self._changed_at[name] = self._step
        self._seen = self._seen | changes
        self._close_edits(changes.keys() - self.seal.open_edits)
        self._is_rejected &= bool(self.edits)
        self.spoilt = self._on_any_rank(self._not_finite([*changes, *self.spoilt]) & self._finite)

    def look_for_nan(self) -> None:
        """It costs no fingerprint while the weights are finite."""
        if suspects := self.find_not_finite(self._tensors(self._finite & self._seen.keys())):
            self._suspects, self._unchecked = self._suspects.union(suspects), None
            self.look()

    def find_not_finite(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        return self._on_any_rank(not_finite(tensors))

    def require_acceptable(self) -> None:
        """Raises for an open edit that no round could make the same on all peers."""
        weights, layouts = self._replica.weights, self._layouts
        if names := [name for name in self.edits if layout_of(weights[name]) != layouts[name]]:
            raise UsageError(
                f"{list_names(names)} changed in shape or dtype; convert the model before it joins"
            )
        outside = self._ever_trainable.intersection(list(weights)[len(self._replica.parameters) :])
        if names := [name for name in self.edits if name in outside]:
            raise UsageError(
                f"parameters that the inner optimizer lacks have changed, so peers would drift "
                f"apart: {list_names(names)}; give them to the inner optimizer, freeze them with "
                "requires_grad_(False), or pass as `model` only the part that it trains"
            )

    # A round votes on them.

    def vote(self, sketch: bytes) -> EditVote:
        indices, is_new, self._is_new = self._indices(), self._is_new, False
        self._voted = {
            name: abridge(self._seen[name]) for name in sorted(self.edits, key=indices.__getitem__)
        }
        if not self._voted:
            return EditVote(is_new=is_new)
        return EditVote(
            tensors=digest_of_indices(map(indices.__getitem__, self._voted)),
            before=self._digest_over_ranks(map(self.edits.__getitem__, self._voted)),
            after=self._digest_over_ranks(self._voted.values()),
            sketch=sketch,
            is_habit=not self._habits().isdisjoint(self._voted),
            counts=not (is_new and self._has_inherited),
        )

    def accept_ours(self, names: Collection[str]) -> None:
        """Closes the edits that we voted for. One that has been edited again stays open."""
        self.edits |= {name: self._voted[name] for name in names}
        self._close_edits(names)
        self._note_accepted(names)
        self.seal = Seal(
            self.seal.fingerprints, self.seal.copies, self.seal.open_edits - set(names)
        )

    def accept_theirs(self, names: Collection[str], *, reseal: bool) -> None:
        """Call it once these weights hold the values from a round that we missed.

        With `reseal`, the others made the edit before our latest step, so it is part of that.
        """
        names = [name for name in names if name in self._seen]
        taken, seal = fingerprints(self._tensors(names)), self.seal
        self.edits = {name: each for name, each in self.edits.items() if name not in taken}
        self._seen = self._seen | taken
        self._note_accepted(names)
        if reseal:
            copies = seal.copies | self._copy(self._habits() & taken.keys())
            self.seal = Seal({**seal.fingerprints, **taken}, copies, seal.open_edits - taken.keys())

    def reject(self) -> None:
        self._is_rejected = True

    def recently_edited(self) -> list[int]:
        """Returns the parameters that may hold an edit which no step has started from."""
        names, count = self._habits() | self.edits.keys(), len(self._replica.parameters)
        return [i for i, name in enumerate(self._replica.weights) if name in names and i < count]

    def may_copy(self, names: Iterable[str]) -> bool:
        weights = self._replica.weights
        if not (size := sum(weights[name].nbytes for name in names)):
            return True
        trained = sum(each.nbytes for each in self._replica.parameters if each.requires_grad)
        return size <= max(COPY_ALLOWANCE_BYTES, 2 * trained)

    # The agreed state is given away.

    def seal_with_edits(self) -> Seal:
        """Returns a seal of the weights as we last saw them, with their open edits."""
        return Seal(self._seen)

    def require_sealed(self, seal: Seal, weights: Mapping[str, torch.Tensor] | None = None) -> None:
        """Raises `EditedError` unless these weights, or else all the model's, are the seal's."""
        if (fault := self.fault) is not None:
            raise EditedError(fault)
        if unsettled := seal.open_edits - seal.copies.keys():
            raise EditedError(awaiting_vote(unsettled))
        names = [name for name in seal.fingerprints if name not in seal.copies]
        weights = self._tensors(names) if weights is None else weights
        given = {name: weights[name] for name in names if name in weights}
        edited = [n for n, each in fingerprints(given).items() if each != seal.fingerprints[n]]
        if edited:
            self._suspects = self._suspects.union(edited)
            raise EditedError(f"{list_names(edited)} changed outside step()")

    def why_not_sealed(self, seal: Seal | None = None) -> str | None:
        try:
            self.require_sealed(seal or self.seal)
        except EditedError as error:
            return error.cause
        return None

    def require_sealed_on_all_ranks(self, seal: Seal) -> None:
        cause = self.why_not_sealed(seal)
        if self._ranks.add_up([cause is not None])[0]:
            raise EditedError(cause or "another rank's weights changed outside step()")

    def require_no_known_edit(self, seal: Seal) -> None:
        """This quick check spares a donor that has declined before a copy of its state."""
        suspects = sorted(self._suspects - seal.copies.keys())[:1]
        self.require_sealed(seal, self._tensors(suspects))

    def constant(self) -> set[str]:
        """Returns the weights that are unlikely to change, which a snapshot need not copy."""
        return self._seen.keys() - self._watched(())

    def _indices(self) -> dict[str, int]:
        buffers = self._replica.buffers.agreed
        return {name: i for i, name in enumerate(self._replica.weights) if name not in buffers}

    def _tensors(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """A weight that has got an anchor since the last step is watched there until the next."""
        weights, listed = self._replica.weights, list(self._replica.weights)
        anchored = {listed[index]: index for index in self._loop.anchored()}
        return {
            name: self._loop.agreed_weight(anchored[name]) if name in anchored else weights[name]
            for name in names
        }

    def _compared_whole(self, stepped: Iterable[int]) -> set[str]:
        return self._watched(stepped).union(self._seen if self.compares_all else ())

    def _watched(self, stepped: Iterable[int]) -> set[str]:
        """Returns the weights that are likely to change."""
        weights, listed = self._replica.weights, list(self._replica.weights)
        trainable = {
            n for n, each in weights.items() if each.requires_grad or each.grad is not None
        }
        # One outside the optimizer stays watched, as a GAN freezes its parts in turn.
        outside = trainable.intersection(listed[len(self._replica.parameters) :])
        self._ever_trainable = self._ever_trainable | outside
        changed = self._recent(self._changed_at) | self._suspects
        return trainable | self._ever_trainable | changed | {listed[index] for index in stepped}

    def _changes(self, names: Iterable[str]) -> dict[str, bytes]:
        """Returns the fingerprints that are not as we last saw them."""
        found = fingerprints(self._tensors(names))
        return {name: each for name, each in found.items() if each != self._seen.get(name)}

    def _changed_slices(self, names: Iterable[str]) -> set[str]:
        found = fingerprints(self._tensors(names), turn=self._step)
        return {n for n, each in found.items() if each != slice_of(self._seen[n], self._step)}

    def _same_on_all_ranks(self, changes: dict[str, bytes]) -> dict[str, bytes]:
        """Gives every rank the first one's values of the weights that all of them hold whole."""
        ranks = self._ranks
        if ranks.count == 1 or not (tensors := self._tensors(self._on_any_rank(changes))):
            return changes
        ours = fingerprints(tensors)
        firsts = ranks.broadcast({name: abridge(each) for name, each in ours.items()})
        odd = [n for n in ours if abridge(ours[n]) != firsts[n] and not is_sharded(tensors[n])]
        for name in self._on_any_rank(odd):
            assign(tensors[name], ranks.broadcast(copy_to_cpu(tensors[name])))
            ours |= fingerprints({name: tensors[name]})
        changed = self._on_any_rank([name for name in ours if ours[name] != self._seen[name]])
        return {name: ours[name] for name in changed}

    def _on_any_rank(self, names: Collection[str]) -> list[str]:
        if not self._ranks.add_up([len(names)])[0]:
            return []
        ours, everything = set(names), list(self._indices())
        counts = self._ranks.add_up([name in ours for name in everything])
        return [name for name, count in zip(everything, counts, strict=True) if count]

    def _not_finite(self, names: Iterable[str]) -> set[str]:
        return not_finite(self._tensors(names))

    def _close_edits(self, names: Collection[str]) -> None:
        """Forgets the edits of those weights that are back where the edit began."""
        moved = self._on_any_rank([n for n in names if abridge(self._seen[n]) != self.edits[n]])
        for name in set(names).difference(moved):
            del self.edits[name]

    def _digest_over_ranks(self, parts: Iterable[bytes]) -> bytes:
        ours = abridge(*parts)
        return abridge(*self._ranks.collect("a vote", ours)) if self._replica.is_sharded else ours

    def _note_accepted(self, names: Collection[str]) -> None:
        for name in names:
            self._changed_at[name] = self._accepted_at[name] = self._step

    def _habits(self) -> set[str]:
        return self._recent(self._accepted_at) & self._seen.keys()

    def _recent(self, steps: Mapping[str, int]) -> set[str]:
        return {name for name, step in list(steps.items()) if self._step - step < HABIT_STEPS}

    def _copy(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        tensors = self._tensors(names if self.may_copy(names) else ())
        return {
            n: t.detach().clone() if is_sharded(t) else copy_to_cpu(t) for n, t in tensors.items()
        }
