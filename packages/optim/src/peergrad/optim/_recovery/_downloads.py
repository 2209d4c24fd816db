"""Asks donors for what `Donor` gives, and checks each answer before it takes any memory."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from peergrad.averaging import AsyncStateTransfer, DownloadedState, NoStateError
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._progress._tracker import Tracker
from peergrad.optim._recovery._donor import DESCRIPTION, MAX_ROUNDS_A_REQUEST, ROUNDS, SNAPSHOT
from peergrad.optim._recovery._download_notices import DownloadNotices
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._tree import UNLIMITED_BYTES
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, Runtime


class Downloads:
    """Each call raises `NoStateError` if none of its donors answers soundly."""

    def __init__(
        self, transfer: AsyncStateTransfer, tracker: Tracker, source: StateSource, runtime: Runtime
    ) -> None:
        self._transfer = transfer
        self._tracker = tracker
        self._source = source
        self._runtime = runtime

    @property
    def round_bytes(self) -> int:
        return self._source.round_bytes(contributors=len(self._tracker.progress.allies))

    async def description(self, donors: Collection[PeerId]) -> Description:
        def check(tree: Any, _: int) -> None:
            Description.from_tree(tree)

        answer = await self._download(donors, request=DESCRIPTION, on_outline=check, max_bytes=0)
        return Description.from_tree(answer.state)

    async def rounds(self, donors: Collection[PeerId], *, after: History) -> list[Round]:
        """At least one, and perhaps not all that there are."""

        def check(trees: Any, _: int) -> None:
            if not isinstance(trees, list) or not 0 < len(trees) <= MAX_ROUNDS_A_REQUEST:
                raise ProtocolError("it sent something other than a few rounds")
            parent = after
            for each in map(Round.from_tree, trees):
                if each.parent != parent:
                    raise ProtocolError("its rounds do not follow from our history")
                self._source.check_round(each)
                parent = each.history

        answer = await self._download(
            donors,
            request=[ROUNDS, after.to_tree()],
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

        `on_choice` hears which step is on its way, and again if that changes.
        """

        def check(tree: Any, _: int) -> None:
            snapshot = Snapshot.from_tree(tree)
            self._source.check_snapshot(snapshot)
            on_choice(snapshot.history)

        answer = await self._download(
            donors,
            request=SNAPSHOT,
            reuse=self._source.reusable_weights(),
            on_outline=check,
            on_progress=DownloadNotices(self._runtime.clock),
            background=True,
            max_bytes=UNLIMITED_BYTES,
        )
        return Snapshot.from_tree(answer.state)

    async def _download(self, donors: Collection[PeerId], **options: Any) -> DownloadedState:
        shuffled = sorted(donors)
        self._runtime.random.shuffle(shuffled)  # So that joiners do not all lean on the same few.
        download = asyncio.create_task(self._transfer.download(shuffled, **options))

        def is_hopeful() -> bool:
            """The transfer waits for donors that are cut off. That pays only if no others serve."""
            progress = self._tracker.progress
            return progress.forks.best is None or not progress.reports.keys().isdisjoint(donors)

        if not await self._tracker.run_while(is_hopeful, download):
            raise NoStateError("the donors have gone")
        return download.result()
