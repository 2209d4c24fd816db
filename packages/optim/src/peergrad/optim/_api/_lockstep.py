"""Makes several ranks one peer. The first talks to the swarm, and the others do as it does.

In each call that the user makes on all ranks, the first sends commands and then an ending.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from random import Random
from typing import Any, Concatenate, ParamSpec, TypeVar

from peergrad.averaging import DeclinedError
from peergrad.optim._exchange._relay import decode_skeleton, encode_skeleton, send_state
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._local._local_state import Batch, LocalState
from peergrad.optim._local._quota import Quota
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._progress._summary import PeerStatus, RunStatus
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import gather, is_sharded
from peergrad.optim._state._tree import digest_of_tree, tensors_in
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError, UsageError, map_leaves

P = ParamSpec("P")
T = TypeVar("T")


class Lockstep:
    """This carries the first rank's commands to the others. With one rank it does nothing."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.is_in_command = False
        """An error in a command leaves this True, since the ranks' states may differ then."""
        self._is_leading = False

    @contextmanager
    def leading(self) -> Iterator[None]:
        """The others `follow` during this block, and until `finish`."""
        was_leading, self._is_leading = self._is_leading, True
        try:
            yield
        finally:
            self._is_leading = was_leading

    def tell(self, *command: Any) -> None:
        """Sends a command, unless the others are running this very code."""
        if self._is_leading and not self.is_in_command:
            self.ranks.send(list(command))

    @contextmanager
    def command(self, name: str, *arguments: Any, **options: Any) -> Iterator[None]:
        """The others call this method of their `LocalState` while we run the block."""
        if self.is_in_command or not self._is_leading:
            yield
            return
        with self.together():
            self.ranks.send(["call", name, list(map(_pack, arguments)), options])
            yield
            self.ranks.barrier(f"the end of {name}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """The block is a command, though the others may run it without being told."""
        self.is_in_command = True
        yield
        self.is_in_command = False

    def finish(self, status: RunStatus, quota: Quota) -> None:
        peers = {bytes(peer): asdict(each) for peer, each in status.peers.items()}
        plain = asdict(replace(status, peers={}, last_round=None)) | {"peers": peers}
        self.ranks.send(["done", plain, asdict(quota)])

    def follow(self, local: LocalState) -> tuple[RunStatus, Quota]:
        """Obeys the first rank until its call ends."""
        while True:
            match self.ranks.receive():
                case ["call", name, arguments, options]:
                    getattr(local, name)(*map(_unpack, arguments), **options)
                    self.ranks.barrier(f"the end of {name}")
                case ["snapshot", with_edits]:
                    with suppress(DeclinedError):  # The first rank declines too.
                        local.source.snapshot(with_edits=with_edits)
                case ["capture"]:
                    with suppress(UsageError):  # The first rank reports it.
                        local.checkpoints.capture()
                case ["gather", name]:
                    gather(local.replica.weights[name])
                case ["waiting"]:
                    pass
                case ["done", status, quota]:
                    peers = status["peers"].items()
                    status["peers"] = {PeerId(raw): PeerStatus(**each) for raw, each in peers}
                    quota["owner"] += self.ranks.index.to_bytes(4)
                    return RunStatus(**status), Quota(**quota)


def _repeated(
    method: Callable[Concatenate[LocalState, P], T],
) -> Callable[Concatenate["_LeadingState", P], T]:
    """Its arguments must be plain data, or be positional and known to `_pack`.

    An error in it ends the call on all ranks, so the caller must not catch one and go on.
    """

    def repeat(self: "_LeadingState", /, *arguments: P.args, **options: P.kwargs) -> T:
        with self.lockstep.command(method.__name__, *arguments, **options):
            return method(self, *arguments, **options)

    return repeat


class _LeadingState(LocalState):
    """The first rank's state has the others repeat these calls."""

    lockstep: Lockstep

    drop_batches = _repeated(LocalState.drop_batches)
    check_batches = _repeated(LocalState.check_batches)
    inspect = _repeated(LocalState.inspect)
    holds = _repeated(LocalState.holds)
    vote = _repeated(LocalState.vote)
    follow_total_steps = _repeated(LocalState.follow_total_steps)
    use_loader = _repeated(LocalState.use_loader)
    report_lease = _repeated(LocalState.report_lease)
    withdraw_offer = _repeated(LocalState.withdraw_offer)

    def read_own_checkpoint(self, checkpoint: object) -> Snapshot:
        with self.lockstep.command("follow_read"):
            return super().read_own_checkpoint(checkpoint)

    def add_batch(self, batch: Batch) -> int:
        with self.lockstep.together():  # Each rank begins its `step()` with this.
            return super().add_batch(batch)

    def contribute(self) -> Contribution:
        with self.lockstep.command("assist"):
            return super().contribute()

    def expect(self, held: Round) -> None:
        with self.lockstep.command("expect", _for_others(replace(held, means=[]))):
            super().expect(held)

    def apply(self, update: Update) -> None:
        theirs = update
        if isinstance(update, Round):
            theirs = _for_others(update, relays_means=self.replica.is_sharded)
        with self.lockstep.command("apply", theirs):
            super().apply(update)


def _for_others(update: Round, *, relays_means: bool = False) -> Round:
    """Leaves out the values of edits that the ranks have made themselves."""
    patches = update.patches if update.is_replayed else dict.fromkeys(update.patches)
    means = [each.to("meta") for each in update.means] if relays_means else update.means
    return replace(update, means=means, patches=patches)


def _pack(argument: Any) -> list[Any]:
    match argument:
        case Round(means=[first, *_]) if first.is_meta:
            tree, means = replace(argument, means=[]).to_tree(), encode_skeleton(argument.means)
            return ["round", tree, argument.is_replayed, means]
        case Round():
            return ["round", argument.to_tree(), argument.is_replayed, None]
        case Snapshot():
            return ["snapshot", encode_skeleton(argument.to_tree())]
        case LeaseTerms():
            return ["terms", vars(argument) | {"schedule": argument.schedule.to_tree()}]
    return ["plain", argument]


def _unpack(packed: list[Any]) -> Any:
    match packed:
        case ["round", tree, is_replayed, means]:
            update = Round.from_tree(tree, is_replayed=is_replayed)
            return update if means is None else replace(update, means=decode_skeleton(means))
        case ["snapshot", skeleton]:
            return Snapshot.from_tree(decode_skeleton(skeleton))
        case ["terms", terms]:
            return LeaseTerms(**terms | {"schedule": DataSchedule.from_tree(terms["schedule"])})
    return packed[1]


def start_local_state(
    replica: Replica, config: RunConfig, lockstep: Lockstep, random: Random
) -> LocalState:
    """Ranks that begin with different states all take the first's."""
    ranks = lockstep.ranks
    if ranks.count == 1:
        return LocalState(replica, config, ranks, random)
    # Ranks whose step is cut short at the same point must still have one history.
    random = Random(ranks.broadcast(random.randbytes(16)))
    local = (_LeadingState if ranks.is_first else LocalState)(replica, config, ranks, random)
    description = local.source.description
    model = description.digest() + digest_of_tree([description.groups, description.run.codecs])
    model += digest_of_tree(config.total_steps)
    if len(set(ranks.collect("their models", model))) > 1:
        raise MismatchError("the ranks differ in their model, optimizer, strategy or total_steps")
    if len(set(ranks.collect("their states", local.history.digest))) > 1:
        _take_first_state(local, ranks)
    if isinstance(local, _LeadingState):
        local.lockstep = lockstep
        local.source.tell_ranks = lockstep.tell
    return local


def _take_first_state(local: LocalState, ranks: Ranks) -> None:
    """Each rank keeps its own shards, since those are the only copy."""
    ours = local.live_snapshot()
    shards = {at: each for at, each in enumerate(tensors_in(ours.state)) if is_sharded(each)}
    if ranks.is_first:
        ranks.send([_pack(ours), list(shards)])
        send_state(ours.state, ranks)
        return
    packed, positions = ranks.receive()
    theirs = _unpack(packed)
    blanks = tensors_in(theirs.state)
    kept = {id(blanks[at]): each for at, each in zip(positions, shards.values(), strict=True)}
    del ours  # Our old moments must be free to go.
    local.apply(replace(theirs, state=map_leaves(theirs.state, lambda x: kept.get(id(x), x))))
