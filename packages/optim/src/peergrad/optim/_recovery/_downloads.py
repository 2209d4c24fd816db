"""Asks donors for what `Donor` gives, and checks each answer before it takes any memory."""

import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from peergrad.averaging import AsyncStateTransfer, DownloadedState, NoStateError
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import MAX_ROUNDS_PER_REQUEST, Wanted, request_for_frozen
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._tree import UNLIMITED_BYTES, layout_of
from peergrad.p2p import PeerId
from peergrad.utils import Clock, ProtocolError, Runtime, race

logger = logging.getLogger("peergrad.optim")


class Downloads:
    """Each call raises `NoStateError` if none of its donors answers soundly."""

    def __init__(
        self,
        transfer: AsyncStateTransfer,
        membership: RunMembership,
        source: StateSource,
        runtime: Runtime,
        run_id: str,
        limits: RecoveryLimits,
    ) -> None:
        self._transfer = transfer
        self._membership = membership
        self._source = source
        self._runtime = runtime
        self._run_id = run_id
        self._limits = limits

    @property
    def round_bytes(self) -> int:
        return self._source.round_bytes(contributors=len(self._membership.view.compatible))

    async def require_like_ours(self, donors: Collection[PeerId]) -> None:
        """Raises `MismatchError` with what differs between their model or strategy and ours."""

        def check(tree: Any, _: int) -> None:
            Description.from_tree(tree)

        request = Wanted.DESCRIPTION.value
        answer = await self._download(donors, request=request, on_outline=check, max_bytes=0)
        theirs = Description.from_tree(answer.state)
        self._source.require_like(theirs, f"the peers of {self._run_id!r}")

    async def rounds(self, donors: Collection[PeerId], *, after: History) -> list[Round]:
        """Returns at least one, and perhaps not all that there are."""

        def check(trees: Any, _: int) -> None:
            if not isinstance(trees, list) or not 0 < len(trees) <= MAX_ROUNDS_PER_REQUEST:
                raise ProtocolError("it sent something other than a few rounds")
            parent = after
            for each in map(Round.from_tree, trees):
                if each.parent != parent:
                    raise ProtocolError("its rounds do not follow from our history")
                self._source.check_round(each)
                parent = each.history

        answer = await self._download(
            donors,
            request=[Wanted.ROUNDS.value, after.to_tree()],
            on_outline=check,
            max_bytes=UNLIMITED_BYTES,
        )
        rounds = list(map(Round.from_tree, answer.state))
        try:
            for each in rounds:
                await self._runtime.offload(each.verify)
        except ProtocolError as error:
            raise NoStateError(f"a donor's rounds are damaged: {error}") from None
        return rounds

    async def snapshot(
        self, donors: Collection[PeerId], *, on_choice: Callable[[History], None]
    ) -> Snapshot:
        """It gives way to rounds, which their donors soon forget.

        The frozen weights that we hold already stay left out of it.
        `on_choice` hears which step is on its way, and again if that changes.
        """

        def check(tree: Any, _: int) -> None:
            snapshot = Snapshot.from_tree(tree)
            self._source.check_snapshot(snapshot)
            on_choice(snapshot.history)

        answer = await self._download(
            donors,
            request=Wanted.SNAPSHOT.value,
            reuse=self._source.reusable_weights(),
            on_outline=check,
            on_progress=DownloadNotices(self._runtime.clock, self._limits),
            background=True,
            max_bytes=UNLIMITED_BYTES,
        )
        snapshot = Snapshot.from_tree(answer.state)
        lacking = await self._runtime.offload(partial(self._source.lacking, snapshot))
        if not lacking:
            return snapshot
        view = self._membership.view
        holders = view.forks.holders_of(view.forks.best) if view.forks.best else []
        download = partial(
            self._download,
            {*holders, *(view.reports.keys() & answer.donors)} or donors,
            reuse=list(lacking.values()),
        )
        return await fetch_frozen(snapshot, list(lacking), download, self._runtime, self._limits)

    async def _download(self, donors: Collection[PeerId], **options: Any) -> DownloadedState:
        shuffled = sorted(donors)
        self._runtime.random.shuffle(shuffled)  # So that joiners do not all lean on the same few.
        return await race(self._transfer.download(shuffled, **options), self._give_up_on(donors))

    async def _give_up_on(self, donors: Collection[PeerId]) -> NoReturn:
        """The transfer waits for donors that are cut off, which pays only if no others serve."""

        def are_replaceable() -> bool:
            view = self._membership.view
            return view.reports.keys().isdisjoint(donors) and view.forks.best is not None

        await self._membership.changes.wait_until(are_replaceable)
        raise NoStateError("the donors have gone")


async def fetch_frozen(
    snapshot: Snapshot,
    indices: Sequence[int],
    download: Callable[..., Awaitable[DownloadedState]],
    runtime: Runtime,
    limits: RecoveryLimits,
) -> Snapshot:
    """Returns the snapshot with these of its left-out weights, or raises `NoStateError`."""
    weights = list(snapshot.state["weights"].values())

    def check(tensors: Any, _: int) -> None:
        are_tensors = isinstance(tensors, list) and all(map(torch.is_tensor, tensors))
        if not are_tensors or [*map(layout_of, tensors)] != [
            layout_of(weights[i]) for i in indices
        ]:
            raise ProtocolError("it sent something other than the frozen weights")

    answer = await download(
        request=request_for_frozen({index: snapshot.frozen[index] for index in indices}),
        on_outline=check,
        on_progress=DownloadNotices(runtime.clock, limits),
        background=True,
        max_bytes=UNLIMITED_BYTES,
    )
    snapshot = snapshot.with_weights(dict(zip(indices, answer.state, strict=True)))
    # A donor reads them from its model, which its user may have edited meanwhile.
    if altered := await runtime.offload(partial(snapshot.altered, indices)):
        reason = f"{altered[0]} changed outside step()"
        raise NoStateError(f"on the donor, {reason}", declined=dict.fromkeys(answer.donors, reason))
    return snapshot


class DownloadNotices:
    """It is an `on_progress` for one download. Its warnings show with no logging set up."""

    def __init__(self, clock: Clock, limits: RecoveryLimits) -> None:
        self._clock = clock
        self._interval = limits.notice_seconds
        self._last: tuple[float, int] | None = None

    def __call__(self, done: int, size: int) -> None:
        now = self._clock()
        if self._last is None or done < self._last[1]:  # The donors may offer another step.
            self._last = now, done
        seconds, gained = now - self._last[0], done - self._last[1]
        if seconds >= self._interval and done < size:
            self._last = now, done
            left = f"about {(size - done) * seconds / gained:,.0f} s to go" if gained else "stalled"
            logger.warning(
                "downloading the run's state: %s of %s MB, %s",
                f"{done / 1e6:,.1f}",
                f"{size / 1e6:,.1f}",
                left,
            )
