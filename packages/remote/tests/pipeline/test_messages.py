"""A peer may be broken, so whatever it sends is taken or refused, and never raises otherwise."""

import contextlib
from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peergrad.averaging import EncodedTree, Lossless
from peergrad.optim import History
from peergrad.p2p import Identity
from peergrad.remote._pipeline._local._parcel import Parcel, open_targets
from peergrad.remote._pipeline._rules._plan import Plan, PlanMember, StageMove
from peergrad.remote._pipeline._rules._status import Goal, ReplicaStatus
from peergrad.utils import ProtocolError

ONE, OTHER, LAST = sorted(Identity(random=Random(each)).peer_id for each in range(3))
HISTORY = History(step=3, samples=24, digest=bytes(16), lineage=bytes(8))
CPU = torch.device("cpu")
STATUS = ReplicaStatus(
    stage=0,
    history=HISTORY,
    unstarted=(1, 2),
    unlinked=frozenset([ONE]),
    acknowledged=frozenset([LAST]),
    batch_rows=2.0,
    seconds={0: 0.5},
    checkpoints=((1, HISTORY),),
    ties={0: "float32"},
    evaluated=HISTORY,
    losses=(1.5,),
)
PLAN = Plan(
    id=bytes(12),
    attempt=bytes(12),
    history=HISTORY,
    goal=Goal.STEP,
    generation=0,
    members={peer: PlanMember(stage, 1, "") for peer, stage in [(ONE, 0), (OTHER, 0), (LAST, 1)]},
    routes=[[ONE, OTHER, ONE], [LAST] * 3],
    move=StageMove(OTHER, 1),
)


@pytest.mark.parametrize(
    ("message", "decode"), [(STATUS, ReplicaStatus.decode), (PLAN, lambda e: Plan.decode(e, 2))]
)
@given(st.data())
def test_a_damaged_message_is_taken_or_refused(message, decode, data):
    encoded = bytearray(message.encode())
    assert decode(bytes(encoded)) == message
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ProtocolError):
        decode(bytes(encoded))


def test_a_plan_must_route_each_micro_batch_through_each_stage():
    with pytest.raises(ProtocolError, match="each micro-batch once"):
        Plan.decode(replace(PLAN, routes=[[ONE, OTHER], [LAST]]).encode(), 2)


def test_a_parcel_that_does_not_fit_is_refused():
    stranger, outputs = EncodedTree.of([1], Lossless()), torch.ones(2, requires_grad=True)
    parcel = Parcel.of_outputs(outputs, stranger, 2, Lossless())
    with pytest.raises(ProtocolError, match="activations"):
        replace(parcel, differentiable=[1]).open_inputs(CPU)
    with pytest.raises(ProtocolError, match="targets"):
        open_targets(parcel.targets, CPU)
    with pytest.raises(ProtocolError, match="gradients"):
        Parcel.of_gradients([torch.ones(3)], Lossless()).open_gradients([outputs])
