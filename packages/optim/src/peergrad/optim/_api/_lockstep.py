"""Makes several ranks one peer. The first talks to the swarm, and the others do as it does.

In each call that the user makes on all ranks, the first sends commands and then an ending.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from random import Random
from typing import Any

from peergrad import utils
from peergrad.averaging import NoContributorsError
from peergrad.optim._local._local_state import LocalState
from peergrad.optim._local._quota import Quota
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._local._updates import Contribution, Round, Snapshot, Update
from peergrad.optim._progress._summary import PeerStatus, RunStatus
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.p2p import PeerId

# The others raise the first of these that fits the first rank's error, or else `RuntimeError`.
_ERRORS: list[type[BaseException]] = [
    NoContributorsError,
    utils.MismatchError,
    utils.ClosedError,
    utils.UsageError,
    utils.NetworkError,
    utils.PeerError,
    KeyboardInterrupt,
]


class _LeadingState(LocalState):
    """The first rank's state has the others repeat its calls, but for `add_batch` and saving."""

    def drop_batches(self) -> None:
        self._ranks.send(["drop_batches"])
        super().drop_batches()

    def check_batches(self) -> None:
        self._ranks.send(["check_batches"])
        super().check_batches()

    def contribute(self) -> Contribution:
        self._ranks.send(["contribute"])
        return super().contribute()

    def vote(self, trainable: bytes) -> tuple[bytes, bytes | None]:
        self._ranks.send(["vote", trainable])
        return super().vote(trainable)

    def expect(self, held: Round) -> None:
        self._ranks.send(["expect", replace(held, means=[]).to_tree(), held.is_replayed])
        super().expect(held)

    def apply(self, update: Update) -> None:
        command = "step" if isinstance(update, Round) else "load"
        self._ranks.send([command, update.to_tree(), update.is_replayed])
        super().apply(update)


def start_local_state(
    replica: Replica, config: RunConfig, ranks: Ranks, random: Random
) -> LocalState:
    """Ranks that begin with different states all take the first's."""
    if ranks.count == 1:
        return LocalState(replica, config, ranks, random)
    local = (_LeadingState if ranks.is_first else LocalState)(replica, config, ranks, random)
    kind, history = local.source.description.digest(), local.history.digest
    first_kind, first_history = ranks.broadcast([kind, history])
    odd_kinds, odd_histories = ranks.add_up([kind != first_kind, history != first_history])
    if odd_kinds:
        raise utils.MismatchError("the ranks differ in their model, optimizer or strategy")
    if odd_histories:
        snapshot = Snapshot.from_tree(ranks.broadcast(local.source.snapshot().to_tree()))
        if not ranks.is_first:
            local.apply(snapshot)
    if ranks.is_first:
        local.source.before_gathering = lambda: ranks.send(["snapshot"])
    return local


@contextlib.contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """Passes the first rank's error on to the others. Without one, `finish` must follow."""
    try:
        yield
    except BaseException as error:
        kind = next((i for i, each in enumerate(_ERRORS) if isinstance(error, each)), None)
        with contextlib.suppress(RuntimeError):  # The others' death may be the error.
            ranks.send(["failed", kind, str(error) or type(error).__name__])
        raise


def finish(ranks: Ranks, status: RunStatus, quota: Quota) -> None:
    peers = {bytes(peer): asdict(each) for peer, each in status.peers.items()}
    plain = asdict(replace(status, peers={}, last_round=None)) | {"peers": peers}
    ranks.send(["done", plain, asdict(quota)])


def follow(local: LocalState, ranks: Ranks) -> tuple[RunStatus, Quota]:
    """Obeys the first rank until its call ends. After an error of our own we go on, as it does."""
    errors: list[BaseException] = []
    while True:
        match ranks.receive():
            case ["done", status, quota] if not errors:
                peers = {PeerId(raw): PeerStatus(**each) for raw, each in status["peers"].items()}
                status |= {"peers": peers, "last_round": local.last_round}
                quota["owner"] += ranks.index.to_bytes(4)
                return RunStatus(**status), Quota(**quota)
            case ["done" | "failed", *_] if errors:
                raise errors[0]
            case ["failed", kind, message]:
                error = RuntimeError if kind is None else _ERRORS[kind]
                raise error(f"on the first rank, {message}")
            case command:
                try:
                    _obey(local, command)
                except Exception as error:
                    errors.append(error)


def _obey(local: LocalState, command: Any) -> None:
    match command:
        case ["drop_batches"]:
            local.drop_batches()
        case ["check_batches"]:
            local.check_batches()
        case ["contribute"]:
            local.contribute()
        case ["vote", trainable]:
            local.vote(trainable)
        case ["expect", tree, is_replayed]:
            local.expect(Round.from_tree(tree, is_replayed=is_replayed))
        case ["step", tree, is_replayed]:
            local.apply(Round.from_tree(tree, is_replayed=is_replayed))
        case ["load", tree, _]:
            local.apply(Snapshot.from_tree(tree))
        case ["snapshot"]:
            local.source.snapshot()
