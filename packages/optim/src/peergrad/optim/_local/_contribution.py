"""Defines what this peer brings to a step, and turns the step's result into a round."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from peergrad.averaging import EncodedTensors, RoundResult, keeping_subnormals
from peergrad.optim._edits._patches import Patches
from peergrad.optim._exchange._kept_means import keep
from peergrad.optim._exchange._outgoing import Outgoing
from peergrad.optim._ledger._ledger import Ledger
from peergrad.optim._local._round_metadata import RoundMetadata, Voter, proposals_in
from peergrad.optim._local._updates import Round, bare_result
from peergrad.optim._replica._module_buffers import BufferChanges
from peergrad.optim._state._history import History
from peergrad.optim._state._tree import decode_tree, encode_tree
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError


@dataclass(frozen=True, eq=False, kw_only=True)
class Collective:
    """A collective is one call of `AsyncAverager.average`."""

    tensors: list[torch.Tensor] | EncodedTensors
    options: Mapping[str, Any]
    """They are keyword arguments of that call."""
    is_last: bool
    """The commit of the last collective is the commit of the step."""


class Contribution:
    """A contribution is what this peer brings to a step, as a sequence of collectives.

    `LocalState` makes it and adds its metadata. From then on, any one thread at a time may use it.
    """

    def __init__(
        self,
        outgoing: Outgoing,
        buffers: BufferChanges,
        *,
        trainable: bytes,
        may_be_last: bool,
        dense_bytes: int,
        metadata: RoundMetadata,
        can_take: Callable[[object, object], bool],
    ) -> None:
        """`can_take` tells whether another member's replacement of a buffer is well formed."""
        self.samples = outgoing.samples
        self.trainable = trainable
        self.dense_bytes = dense_bytes
        """It takes a pass over this many bytes to prepare the collectives."""
        self.nbytes = dense_bytes + sum(each.nbytes for each in buffers.tensors)
        """This includes the buffers."""
        self.uses_device = outgoing.uses_device
        self.metadata = metadata
        self.repeated_samples = 0
        """Earlier rounds have counted so many of `samples`."""
        self.patches: Patches = {}
        self.ledger = Ledger()
        """This is the ledger that the round starts from."""
        self.scheduler_steps = 0
        """The schedule will be at least this far after the step."""
        self._may_be_last = may_be_last
        self.voter = Voter(metadata.edit, has_samples=bool(self.samples))
        self._outgoing, self._buffers, self._can_take = outgoing, buffers, can_take

    @property
    def is_last(self) -> bool:
        """It holds if the run is known to end with this step."""
        return self.ledger.has_all_steps(self.scheduler_steps)

    def begin(self) -> Collective:
        """Returns the first collective. If the step falls through, call it again to start over."""
        return self._collective(self._outgoing.begin())

    def resume(self) -> Collective:
        """Returns the next collective, once one that is not the last has committed."""
        # The algorithm may change the means, and must then leave the same bits on every peer.
        return self._collective(keeping_subnormals(self._outgoing.resume))

    def conclude(self, parent: History, result: RoundResult, us: PeerId) -> Round:
        """Returns the step's round, once the last collective has committed."""
        outgoing = self._outgoing
        if result.weights.get(us):
            outgoing.note_counted()
        earlier = [mean for each in outgoing.earlier for mean in each]
        buffers = {index: self._buffers.tensors[index] for index in result.changed}
        return self._round(
            parent,
            result,
            means=earlier + keep(outgoing.plan, result),
            buffers=dict(sorted((buffers | self._replacements_in(result)).items())),
            patches=self.patches,
            may_be_last=self._may_be_last,
        )

    def conclude_empty(self, parent: History) -> Round | None:
        """Returns the round of a collective that has committed with no samples, if it is needed."""
        group = self.voter.group
        assert group is not None
        if not any(each.needs_round for each in proposals_in(group).values()):
            return None
        result = bare_result(group.id, {}, dict(group.metadata), dict(group.excluded))
        return self._round(parent, result, means=[], buffers={})

    def _round(self, parent: History, result: RoundResult, **content: Any) -> Round:
        proposals = proposals_in(result)
        counted = {str(peer) for peer, weight in result.weights.items() if weight}
        ledger = self.ledger.after(proposals, counted)
        is_final = bool(counted) and ledger.has_all_steps(self.scheduler_steps)
        if not is_final and (ledger.has_all_data or any(p.ends_run for p in proposals.values())):
            is_whole = len(self._outgoing.plan.parameters) == sum(self.trainable)
            is_final = is_whole or self._may_be_last or not (counted and self.voter.counts_at_end)
            ledger = ledger if is_final else replace(ledger, is_closing=True)
        content |= {"trainable": self.trainable, "ledger": ledger}
        return Round.after(parent, result, is_final=is_final, **content)

    def _collective(self, tensors: list[torch.Tensor] | EncodedTensors) -> Collective:
        outgoing, buffers = self._outgoing, self._buffers
        options: dict[str, Any] = {"skip_if": self.voter.reason_to_skip}
        if is_last := isinstance(tensors, EncodedTensors):
            options |= {
                "metadata": self.metadata.to_tree(),
                "buffers": buffers.tensors,
                "changed": buffers.changed,
                "attachment": encode_tree(buffers.replacements) if buffers.replacements else b"",
            }
        else:
            specs = outgoing.plan.earlier[len(outgoing.earlier) - 1]
            options["codec"] = [spec.codec for spec in specs]
            needed = RoundMetadata(edit=self.metadata.edit, proposal=self.metadata.proposal)
            options["metadata"] = needed.to_tree()
        return Collective(tensors=tensors, options=options, is_last=is_last)

    def _replacements_in(self, result: RoundResult) -> dict[int, Any]:
        """Those of the contributor with the most samples win. All peers ignore malformed ones."""
        found: dict[int, Any] = {}
        for peer in sorted(result.attachments, key=lambda p: (result.weights.get(p, 0), p)):
            with suppress(ProtocolError):
                if isinstance(theirs := decode_tree(result.attachments[peer]), dict):
                    found |= {i: each for i, each in theirs.items() if self._can_take(i, each)}
        return found
