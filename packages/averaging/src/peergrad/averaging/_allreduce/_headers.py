"""The opening of an exchange, with no I/O: who contributes, and which buffers travel.

Each member's header gives its weight and the buffers that it changed, which it has found finite.
A contributor must also supply those that only others changed, and learns of them only from the
headers. If there are floats among them, it owes everyone a confirmation, which may excuse it.
An excuse only ever shrinks what travels, so one confirmation is enough.
"""

import math

import xxhash

from peergrad.averaging._allreduce._contribution import Contribution
from peergrad.averaging._allreduce._wire_pb2 import Upload
from peergrad.averaging._errors import ExchangeError
from peergrad.averaging._group._group import Group
from peergrad.averaging._group._schema import describe_difference
from peergrad.averaging._tensors._module_buffers import decode_mask, encode_mask
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, serialize


class Opening:
    """Its properties hold once every other member has been admitted."""

    def __init__(self, group: Group, us: PeerId, contribution: Contribution) -> None:
        self._members = group.members
        self._us = us
        self._buffers = contribution.buffers
        shares = [(bytes(member), group.shares[member]) for member in group.members]
        self.our_header = Upload(
            round_id=group.id,
            plan=xxhash.xxh3_128_digest(serialize(shares)),
            terms=contribution.terms,
            norm=contribution.norm,
            weight=contribution.weight,
            excuse=contribution.excuse,
        )
        if contribution.changed:
            self.our_header.changed = encode_mask(contribution.changed, len(self._buffers))
        self.may_owe_confirmation = contribution.weight > 0 and any(
            buffer.is_floating_point() and index not in contribution.changed
            for index, buffer in enumerate(self._buffers)
        )
        """If not, nothing can excuse us any more, and our values need not wait for the headers."""
        self._headers = {us: self.our_header}
        # By mask, since members tend to change the same buffers.
        self._changed = {self.our_header.changed: contribution.changed}

    @property
    def headers(self) -> dict[PeerId, Upload]:
        return {member: self._headers[member] for member in self._members}

    @property
    def contributors(self) -> list[PeerId]:
        return [member for member in self._members if self._headers[member].weight > 0]

    @property
    def travelling(self) -> tuple[int, ...]:
        """The buffers that some contributor changed."""
        masks = {self._headers[member].changed for member in self.contributors}
        return tuple(sorted({index for mask in masks for index in self._changed[mask]}))

    @property
    def unconfirmed(self) -> list[PeerId]:
        """Who owes a confirmation. Ask before excusing anyone."""
        floats = {index for index in self.travelling if self._buffers[index].is_floating_point()}
        return [
            member
            for member in self.contributors
            if not floats <= self._changed[self._headers[member].changed]
        ]

    def admit(self, member: PeerId, header: Upload) -> None:
        """Raises `ProtocolError` if the header is bad, and `ExchangeError` if it only differs."""
        ours = self.our_header
        # A difference does not say who is wrong. Matchmaking, if it follows, goes by the majority.
        if header.terms != ours.terms:
            difference = describe_difference(header.terms, ours.terms)
            raise ExchangeError(f"{member} differs from {self._us}: {difference}")
        if header.plan != ours.plan:
            raise ExchangeError(f"{member} has other members or shares than {self._us}")
        if not (0 <= header.weight < math.inf and header.norm >= 0):
            raise ProtocolError(f"its weight is {header.weight}, and its norm {header.norm}")
        if header.changed not in self._changed:
            self._changed[header.changed] = decode_mask(header.changed, self._buffers)
        self._headers[member] = header

    def excuse(self, member: PeerId, reason: str) -> None:
        self._headers[member] = Upload(weight=0, excuse=reason)
