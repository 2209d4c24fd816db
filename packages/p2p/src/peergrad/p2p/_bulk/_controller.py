"""Finds by trial how many subflows fill a node's link.

A loss halves one TCP connection's rate, or nearly so, and on a long path that takes many round
trips to mend. Several connections share the harm. The controller measures the node's rate, widens
the channels on its long paths, and keeps that only if the rate has grown. It is the whole node's
rate that counts, since on a full link one channel gains only what the others lose.

Only the time in which some channel is waiting counts, so a trial may span several rounds.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from peergrad.p2p._bulk._channel import BulkChannel
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.utils import ChangeNotifier, Clock

logger = logging.getLogger("peergrad.p2p")


@dataclass
class _ChannelRecord:
    """Holds what the controller knows of one channel."""

    open_subflows: Callable[[int], None]
    """It begins to bring the channel up to so many."""
    bytes_delivered: int = 0
    has_sent: bool = False
    may_ask_at: float = -float("inf")


class SubflowController:
    """Sets the width of all of a node's channels. Its `run` must be running."""

    def __init__(self, clock: Clock, limits: BulkLimits) -> None:
        self._clock = clock
        self._limits = limits
        self._records: dict[BulkChannel, _ChannelRecord] = {}
        self._active: dict[BulkChannel, None] = {}
        """These have subflows, or have sent bulk data since the last tick."""
        self._has_work = asyncio.Event()
        self._busy_ticks = ChangeNotifier()
        self._waiting: list[BulkChannel] = []
        """These waited for a long path at the last tick."""
        self._width = self._fair_share = 0
        self._round_trip = self._busy_seconds = 0.0
        self._busy_bytes = 0

    @property
    def room(self) -> int:
        """The node may have so many more subflows."""
        return self._limits.max_subflows - sum(each.subflow_count for each in self._active)

    def add(self, channel: BulkChannel, open_subflows: Callable[[int], None]) -> None:
        self._records[channel] = _ChannelRecord(open_subflows)
        channel.on_activity = partial(self._activate, channel)

    def remove(self, channel: BulkChannel) -> None:
        del self._records[channel]
        self._active.pop(channel, None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_ticking())
            tasks.create_task(self._keep_trying())

    def _activate(self, channel: BulkChannel) -> None:
        if (record := self._records.get(channel)) is None:
            return
        record.has_sent = True
        if channel not in self._active:
            self._active[channel] = None
            record.bytes_delivered = channel.bytes_delivered
            self._has_work.set()

    # The ticks measure, and keep each channel supplied with subflows.

    async def _keep_ticking(self) -> None:
        while True:
            await self._has_work.wait()
            began_at = self._clock()
            await asyncio.sleep(self._limits.tick_seconds)
            self._tick(self._clock() - began_at)
            if not self._active:
                self._has_work.clear()

    def _tick(self, seconds: float) -> None:
        delivered, senders, waiting = 0, [], []
        for channel in list(self._active):
            channel.tick()
            if (record := self._records.get(channel)) is None:
                continue  # Whatever sends may end a connection, and so remove its channel.
            control = channel.control
            total = channel.bytes_delivered
            sent, record.bytes_delivered = total - record.bytes_delivered, total
            delivered += sent
            is_long = control.min_round_trip >= self._limits.min_round_trip_seconds
            if is_long and (control.is_backlogged or record.has_sent):
                senders.append(channel)
                waiting += [channel] * control.is_backlogged
            elif not channel.needs_ticks:
                del self._active[channel]
            record.has_sent = False
        was_busy, self._waiting = bool(self._waiting), waiting
        if waiting:
            self._round_trip = max(each.control.min_round_trip for each in waiting)
            self._supply(senders)
        if was_busy and waiting:
            self._busy_seconds += seconds
            self._busy_bytes += delivered
            self._busy_ticks.notify()

    def _supply(self, senders: list[BulkChannel]) -> None:
        """All get the same width, or TCP would share the link out by their widths."""
        share = self._limits.max_subflows // len(senders)
        # One subflow is no better than the control connection.
        self._fair_share = share if share > 1 else 0
        for channel in senders:
            channel.width = min(self._width, self._fair_share)
            if (record := self._records.get(channel)) is None:
                continue
            wanted = min(channel.width, channel.subflow_count + self.room)
            if wanted > channel.subflow_count and self._clock() >= record.may_ask_at:
                record.may_ask_at = self._clock() + self._limits.open_seconds
                record.open_subflows(wanted)

    # The trials read those measurements.

    async def _keep_trying(self) -> None:
        limits = self._limits
        pause, rate, should_narrow = 0.0, 0.0, False
        while True:
            earlier, rate = rate, await self._best_rate(pause, usual=rate)
            if rate * limits.drop_factor < earlier:
                pause, should_narrow = 0, False
            while (better := await self._try(rate, narrower=should_narrow)) is not None:
                pause, rate = 0, better
            should_narrow = not should_narrow and pause >= limits.narrow_after_seconds
            least = limits.first_pause_seconds if self._width else limits.first_clean_pause_seconds
            pause = min(max(limits.pause_factor * pause, least), limits.max_pause_seconds)

    async def _best_rate(self, seconds: float, *, usual: float) -> float:
        """Returns the best recent sample after `seconds`, or once that is far below `usual`.

        A mean would count the end of each round, when few channels send, as a sign of loss.
        """
        limits, until = self._limits, self._busy_seconds + seconds
        recent: deque[float] = deque(maxlen=limits.recent_samples)
        await self._warm_up()
        while len(recent) < limits.min_samples or self._busy_seconds < until:
            recent.append(await self._sample())
            if len(recent) == recent.maxlen and max(recent) * limits.drop_factor < usual:
                break
        return max(recent)

    async def _try(self, rate: float, *, narrower: bool) -> float | None:
        """Takes the width one step, and returns the new rate if that step is kept."""
        limits, before = self._limits, self._width
        if (width := self._next_width(rate, narrower=narrower)) == before:
            return None
        self._set_width(width)
        await self._busy_ticks.wait()  # That gives the channels their widths.
        give_up_at = self._busy_seconds + limits.open_seconds
        await self._busy_ticks.wait_until(
            lambda: (
                all(each.subflow_count >= each.width for each in self._waiting)
                or self._busy_seconds >= give_up_at
            )
        )
        await self._warm_up()
        new_rate = await self._sample()
        is_kept = new_rate >= rate * (limits.narrower_gain if narrower else limits.wider_gain)
        verdict = "keeping" if is_kept else "undoing"
        logger.debug("%s %d subflows: %.0f bytes/s against %.0f", verdict, width, new_rate, rate)
        if not is_kept:
            self._set_width(before)
        return new_rate if is_kept else None

    def _next_width(self, rate: float, *, narrower: bool) -> int:
        limits, width = self._limits, self._width
        if narrower:
            return max((each for each in limits.widths if each < width), default=width)
        is_slow = rate * self._round_trip < limits.min_bytes_per_round_trip
        if is_slow or self._fair_share <= width:
            return width
        return min((each for each in limits.widths if each > width), default=width)

    def _set_width(self, width: int) -> None:
        self._width = width
        for record in self._records.values():
            record.may_ask_at = self._clock()
        for channel in list(self._active):
            channel.width = min(channel.width, width)

    async def _warm_up(self) -> None:
        await self._busy_ticks.wait()
        limits = self._limits
        await self._send_for(limits.warm_up_round_trips * self._round_trip - limits.tick_seconds)

    async def _sample(self) -> float:
        """Returns the node's bytes a second."""
        limits, seconds, size = self._limits, self._busy_seconds, self._busy_bytes
        least_seconds = limits.sample_round_trips * self._round_trip
        await self._send_for(max(least_seconds, limits.min_sample_seconds))
        await self._busy_ticks.wait_until(
            lambda: self._busy_bytes >= size + limits.min_sample_bytes
        )
        return (self._busy_bytes - size) / (self._busy_seconds - seconds)

    async def _send_for(self, seconds: float) -> None:
        until = self._busy_seconds + seconds
        await self._busy_ticks.wait_until(lambda: self._busy_seconds >= until)
