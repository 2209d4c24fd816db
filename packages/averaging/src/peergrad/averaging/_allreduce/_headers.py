"""The members' headers settle who contributes, and which buffers travel. This module does no I/O.

Each member's header gives its weight and the buffers that it changed, which it has found finite.
A contributor must also supply those that only others changed, and learns of them only from the
headers. If there are floats among them, it owes everyone a confirmation, in which it may skip the
round. A skip only ever shrinks what travels, so one confirmation is enough.
"""

import math

from peergrad.averaging._allreduce._input import MAX_ATTACHMENT_BYTES, PreparedInput
from peergrad.averaging._allreduce._wire_pb2 import UploadHeader
from peergrad.averaging._errors import AllReduceError
from peergrad.averaging._group._group import MAX_REASON_CHARACTERS, Group
from peergrad.averaging._group._schema import SchemaLookup, describe_difference, schema_digest
from peergrad.averaging._tensors._module_buffers import decode_mask, encode_mask
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError


def new_header(
    ours: PreparedInput, *, round_id: str = "", plan: bytes = b"", search_id: int = 0
) -> UploadHeader:
    return UploadHeader(
        round_id=round_id,
        search_id=search_id,
        plan=plan,
        schema=schema_digest(ours.schema),
        norm=ours.norm,
        weight=ours.weight,
        skip_reason=ours.skip_reason,
        attachment=ours.attachment,
        changed=encode_mask(ours.changed, len(ours.buffers)) if ours.changed else b"",
    )


class HeaderExchange:
    """Collects the headers of one round. Its properties hold once all have been admitted."""

    def __init__(
        self, group: Group, us: PeerId, ours: PreparedInput, plan: bytes, schema_of: SchemaLookup
    ) -> None:
        self._members = group.members
        self._us = us
        self._buffers = ours.buffers
        self._schema_of = schema_of
        self.our_header = new_header(ours, round_id=group.id, plan=plan)
        self.may_owe_confirmation = ours.weight > 0 and any(
            buffer.is_floating_point() and index not in ours.changed
            for index, buffer in enumerate(self._buffers)
        )
        """If not, nothing can make us skip the round, and our values need no headers."""
        self._headers = {us: self.our_header}
        # It goes by mask, since members tend to change the same buffers.
        self._changed = {self.our_header.changed: ours.changed}

    @property
    def headers(self) -> dict[PeerId, UploadHeader]:
        return {member: self._headers[member] for member in self._members}

    @property
    def contributors(self) -> list[PeerId]:
        return [member for member in self._members if self._headers[member].weight > 0]

    @property
    def has_contributors(self) -> bool:
        return any(header.weight > 0 for header in self._headers.values())

    @property
    def travelling(self) -> tuple[int, ...]:
        """Some contributor changed each of these buffers."""
        masks = {self._headers[member].changed for member in self.contributors}
        return tuple(sorted({index for mask in masks for index in self._changed[mask]}))

    @property
    def unconfirmed(self) -> list[PeerId]:
        """These members owe a confirmation. Ask before any `skip`."""
        floats = {index for index in self.travelling if self._buffers[index].is_floating_point()}
        return [
            member
            for member in self.contributors
            if not floats <= self._changed[self._headers[member].changed]
        ]

    def header_of(self, member: PeerId) -> UploadHeader:
        return self._headers[member]

    def admit(self, member: PeerId, header: UploadHeader) -> None:
        """Raises `ProtocolError` if the header is bad, and `AllReduceError` if it only differs."""
        assert member not in self._headers
        ours = self.our_header
        # A difference does not say who is wrong. Matchmaking, if it follows, goes by the majority.
        if header.schema != ours.schema:
            difference = describe_difference(self._schema_of(member), self._schema_of(self._us))
            raise AllReduceError(f"{member} differs from {self._us}: {difference}")
        if header.round_id and header.plan != ours.plan:
            raise AllReduceError(f"{member} has other members, shares or chunks than {self._us}")
        if not (0 <= header.weight < math.inf and header.norm >= 0):
            raise ProtocolError(f"its weight is {header.weight}, and its norm {header.norm}")
        if len(header.attachment) > MAX_ATTACHMENT_BYTES:
            raise ProtocolError(f"its attachment has {len(header.attachment):,} bytes")
        if header.changed not in self._changed:
            self._changed[header.changed] = decode_mask(header.changed, self._buffers)
        self._headers[member] = header

    def skip(self, member: PeerId, reason: str) -> None:
        """Notes that a contributor has withdrawn its values in its confirmation."""
        assert self._headers[member].weight > 0
        self._headers[member] = UploadHeader(weight=0, skip_reason=reason[:MAX_REASON_CHARACTERS])
