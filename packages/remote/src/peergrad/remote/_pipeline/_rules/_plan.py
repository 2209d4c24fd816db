"""A plan fixes who takes part in a round, and which replica of each stage each micro-batch takes.

A plan that breaks is never mended in place. Its members become ready again, and the next plan
either *revises* it, so that they keep their work, or begins another *attempt*.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from peergrad.optim import History
from peergrad.p2p import PeerId, parse_protobuf
from peergrad.remote._pipeline._limits import CHECK_EVERY_STEPS, MAX_MEMBERS, MAX_MICRO_BATCHES
from peergrad.remote._pipeline._rules._status import (
    Goal,
    ReplicaActivity,
    Statuses,
    decode_history,
    decode_peer,
    encode_history,
)
from peergrad.remote._pipeline._wire_pb2 import PlanMessage
from peergrad.utils import ProtocolError

ID_BYTES = 12


class PlanMember(NamedTuple):
    """This is a peer as the leader saw it."""

    stage: int
    serial: int
    generator: str


class StageMove(NamedTuple):
    """Once the round has committed, this peer leaves its stage for that one."""

    peer: PeerId
    stage: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The leader sends the same plan to all its members."""

    id: bytes
    attempt: bytes
    revises: bytes = b""
    history: History | None
    """The round follows this one, or begins the run."""
    goal: Goal
    generation: int
    members: Mapping[PeerId, PlanMember]
    routes: Sequence[Sequence[PeerId]]
    """For each stage, it has the replica that takes each micro-batch."""
    seconds: float = 0.0
    """The busiest member should spend this long in its passes."""
    move: StageMove | None = None

    @property
    def micro_batches(self) -> int:
        return len(self.routes[0])

    @property
    def trains(self) -> bool:
        return self.goal is Goal.STEP and self.micro_batches > 0

    @property
    def checks_weights(self) -> bool:
        """Unlike hardware may round a step differently, from the first one on."""
        step = self.history.step if self.history else 0
        return self.trains and step % CHECK_EVERY_STEPS == 1

    @cached_property
    def replicas(self) -> list[list[PeerId]]:
        stages = range(len(self.routes))
        return [[peer for peer, each in self.members.items() if each.stage == s] for s in stages]

    def micro_batches_of(self, peer: PeerId) -> list[int]:
        route = self.routes[self.members[peer].stage]
        return [index for index, each in enumerate(route) if each == peer]

    def lost_member(self, statuses: Statuses) -> PeerId | None:
        """Returns one that we have no link to, or that is stuck while its stage has another."""
        for peer, member in self.members.items():
            if peer not in statuses:
                return peer
            replicas = (statuses.get(each) for each in self.replicas[member.stage])
            if statuses[peer].is_stuck and any(each and not each.is_stuck for each in replicas):
                return peer
        return None

    def withdrawn_member(self, statuses: Statuses) -> PeerId | None:
        """Returns one that has left the plan unfinished, or will never enter it."""
        for peer, member in self.members.items():
            status = statuses.get(peer)
            if status is None or status.serial < member.serial or status.round_id == self.id:
                continue  # The leader may have had news of it that we have yet to get.
            is_elsewhere = (
                status.activity is not ReplicaActivity.READY and status.plan_id != self.id
            )
            if status.serial > member.serial or is_elsewhere:
                return peer
        return None

    def encode(self) -> bytes:
        message = PlanMessage(
            id=self.id,
            attempt=self.attempt,
            revises=self.revises,
            history=encode_history(self.history),
            goal=self.goal,
            generation=self.generation,
            seconds=self.seconds,
        )
        for peer, each in self.members.items():
            indices = self.micro_batches_of(peer)
            message.members.add(peer=bytes(peer), micro_batches=indices, **each._asdict())
        if self.move:
            message.mover, message.destination = bytes(self.move.peer), self.move.stage
        return message.SerializeToString()

    @classmethod
    def decode(cls, data: bytes, stages: int) -> Self:
        """Raises `ProtocolError` unless each micro-batch takes one member of each stage."""
        message = parse_protobuf(PlanMessage, data)
        members: dict[PeerId, PlanMember] = {}
        takers: list[list[tuple[int, PeerId]]] = [[] for _ in range(stages)]
        if not _is_within_limits(message, stages):
            raise ProtocolError("its plan is malformed")
        for each in message.members:
            peer = decode_peer(each.peer)
            members[peer] = PlanMember(each.stage, each.serial, each.generator)
            takers[each.stage] += ((index, peer) for index in each.micro_batches)
        for each_stage in takers:
            each_stage.sort(key=lambda taker: taker[0])
            if [index for index, _ in each_stage] != list(range(len(takers[0]))):
                raise ProtocolError("its plan does not route each micro-batch once")
        move = StageMove(decode_peer(message.mover), message.destination) if message.mover else None
        return cls(
            id=message.id,
            attempt=message.attempt,
            revises=message.revises,
            history=decode_history(message.history),
            goal=Goal(message.goal),
            generation=message.generation,
            members=members,
            routes=[[peer for _, peer in each] for each in takers],
            seconds=message.seconds,
            move=move,
        )


def _is_within_limits(message: PlanMessage, stages: int) -> bool:
    members = message.members
    return (
        len(message.id) == len(message.attempt) == ID_BYTES
        and len({each.peer for each in members}) == len(members) <= MAX_MEMBERS
        and {each.stage for each in members} == set(range(stages))
        and sum(len(each.micro_batches) for each in members) <= stages * MAX_MICRO_BATCHES
        and message.goal < len(Goal)
        and message.generation < 2**60
        and message.destination < stages
        and 0 <= message.seconds < math.inf
    )
