"""The table remembers what it hears of a round before that round's invitation."""

import pytest

from peergrad.averaging import Group
from peergrad.averaging._commit._table import CommitLimits, CommitTable
from peergrad.averaging._commit._wire_pb2 import CommitMessage
from peergrad.p2p import PeerId

LEADER, US = (PeerId(b"\x12\x20" + index.to_bytes(32)) for index in range(2))


@pytest.mark.parametrize("kind", [CommitMessage.VETO, CommitMessage.VERDICT])
async def test_an_abort_that_overtakes_the_invitation_ends_the_round(sim, kind):
    sent = []
    table = CommitTable(
        US, lambda: sim.now, CommitLimits(), send=lambda *each: sent.append(each), on_decided=id
    )
    table.receive(LEADER, CommitMessage(round_id="round", kind=kind, reason="a member left"))
    table.begin(Group(id="round", members=[LEADER, US]))
    verdict = await table.verdict("round")
    assert (verdict.committed, verdict.reason, sent) == (False, "a member left", [])
