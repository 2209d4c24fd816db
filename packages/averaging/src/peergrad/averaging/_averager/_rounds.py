"""Runs the exchange and the commit for a given group."""

import asyncio
from functools import partial
from urllib.parse import quote

from peergrad.averaging._allreduce._all_reduce import Exchange, Exchanged
from peergrad.averaging._allreduce._arrivals import Arrivals
from peergrad.averaging._allreduce._contribution import Contribution
from peergrad.averaging._allreduce._lane import StagingAreas
from peergrad.averaging._averager._call import Costs
from peergrad.averaging._commit._commit import Verdict
from peergrad.averaging._commit._table import CommitTable
from peergrad.averaging._errors import ExchangeError
from peergrad.averaging._group._group import Group
from peergrad.averaging._membership._membership import Membership
from peergrad.p2p import PeerId, Stream
from peergrad.utils import UsageError


class Rounds:
    """It runs each group's all-reduce, and reports how that went to the group's commit."""

    def __init__(self, membership: Membership, name: str, commits: CommitTable) -> None:
        self._membership = membership
        self._node = membership.node
        self._protocol = f"/peergrad/exchange/1/{quote(name, safe='')}"
        self._commits = commits
        self._arrivals = Arrivals(commits)

    def open(self) -> None:
        self._node.add_handler(self._protocol, self._arrivals.accept)

    async def close(self) -> None:
        await self._node.remove_handler(self._protocol)

    def release(self, round_id: str) -> None:
        """Lets go of the streams of a round that has been decided."""
        self._arrivals.release(round_id)

    async def run(
        self, group: Group, contribution: Contribution, staging: StagingAreas, costs: Costs
    ) -> Exchanged | Verdict:
        """Returns once the round has committed, with the mean staged, or with why it aborted."""
        self._commits.begin(group)
        if not self._commits.is_over(group.id):
            try:
                async with asyncio.TaskGroup() as tasks:
                    taking_part = tasks.create_task(
                        self._take_part(group, contribution, staging, costs)
                    )
                    if (await self._commits.verdict(group.id)).committed:
                        exchanged = await taking_part
                        assert exchanged is not None
                        return exchanged
                    taking_part.cancel()
            except* UsageError as errors:  # The caller gets it bare, and leaves the round.
                raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return await self._commits.verdict(group.id)

    async def _take_part(
        self, group: Group, contribution: Contribution, staging: StagingAreas, costs: Costs
    ) -> Exchanged | None:
        exchange = Exchange(
            group,
            self._node.peer_id,
            contribution,
            staging,
            costs,
            offload=self._node.runtime.offload,
            open_stream=self._open_stream,
            wait_for_stream=partial(self._arrivals.wait_for, group.id),
        )
        try:
            with costs.timing("exchange"):
                exchanged = await exchange.run()
        except ExchangeError as error:
            self._commits.veto(group.id, str(error), error.culprit)
            return None
        with costs.timing("commit"):
            self._commits.finish(group.id, exchanged.digest)
            await self._commits.verdict(group.id)
        return exchanged

    async def _open_stream(self, member: PeerId) -> Stream:
        # The commit needs a link to every member, and matchmaking needed only the leader's.
        await self._membership.link(member)
        return await self._node.open_stream(member, self._protocol)
