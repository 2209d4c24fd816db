"""Finds by trial how many subflows fill a node's link.

A loss halves one TCP connection's rate, or nearly so, and on a long path that takes many round
trips to mend. Several connections share the harm. The controller measures the node's rate, widens
the channels that wait for the network, and keeps that only if the rate has grown. It is the whole
node's rate that counts, since on a full link one channel gains only what the others lose.

Only the time in which some channel is waiting counts, so a trial may span several rounds.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from peergrad.p2p._bulk._channel import BulkChannel
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.utils import ChangeNotifier, Clock


@dataclass
class _ChannelRecord:
    """Holds what the controller knows of one channel."""

    open_subflows: Callable[[int], None]
    """It begins to bring the channel up to so many."""
    bytes_delivered: int = 0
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
        self._busy_seconds = 0.0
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
        if channel not in self._active and not channel.is_closed:
            self._active[channel] = None
            self._records[channel].bytes_delivered = channel.bytes_delivered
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
        delivered, waiting = 0, []
        for channel in list(self._active):
            record, control = self._records[channel], channel.control
            channel.tick()
            delivered += (total := channel.bytes_delivered) - record.bytes_delivered
            record.bytes_delivered = total
            is_long = control.min_round_trip >= self._limits.min_round_trip_seconds
            if control.is_backlogged and is_long:
                waiting.append(channel)
                self._supply(channel)
            elif not channel.subflow_count:
                del self._active[channel]
        was_busy, self._waiting = bool(self._waiting), waiting
        if was_busy and waiting:
            self._busy_seconds += seconds
            self._busy_bytes += delivered
            self._busy_ticks.notify()

    def _supply(self, channel: BulkChannel) -> None:
        record = self._records[channel]
        wanted = min(channel.width, channel.subflow_count + self.room)
        if wanted > channel.subflow_count and self._clock() >= record.may_ask_at:
            record.may_ask_at = self._clock() + self._limits.open_seconds
            record.open_subflows(wanted)

    # The trials read those measurements.

    async def _keep_trying(self) -> None:
        limits = self._limits
        pause, should_narrow = limits.first_pause_seconds, False
        while True:
            rate, has_changed = await self._measure(), False
            while (better := await self._try(rate, narrower=should_narrow)) is not None:
                rate, has_changed = better, True
            if has_changed:
                pause = limits.first_pause_seconds
            await self._send_for(pause)
            should_narrow = not should_narrow and pause >= limits.narrow_after_seconds
            pause = min(2 * pause, limits.max_pause_seconds)

    async def _try(self, rate: float, *, narrower: bool) -> float | None:
        """Takes the waiting channels one step, and returns the new rate if that step is kept."""
        widths = {each: self._next_width(each, rate, narrower=narrower) for each in self._waiting}
        before = {each: each.width for each in widths if each.width != widths[each]}
        if not before:
            return None
        for channel in before:
            channel.width = widths[channel]
            if record := self._records.get(channel):
                record.may_ask_at = self._clock()
                self._supply(channel)
        give_up_at = self._busy_seconds + self._limits.open_seconds
        await self._busy_ticks.wait_until(
            lambda: (
                all(each.subflow_count >= each.width for each in before)
                or self._busy_seconds >= give_up_at
            )
        )
        new_rate, gain = await self._measure(), self._limits.min_gain
        is_kept = new_rate * gain > rate if narrower else new_rate >= rate * gain
        for channel, width in before.items():
            channel.width = min(channel.width if is_kept else width, channel.subflow_count)
        return new_rate if is_kept else None

    def _next_width(self, channel: BulkChannel, rate: float, *, narrower: bool) -> int:
        limits, width = self._limits, channel.width
        if narrower:
            return max((each for each in limits.widths if each < width), default=width)
        if rate * channel.control.min_round_trip < limits.min_bytes_per_round_trip:
            return width
        wider = min((each for each in limits.widths if each > width), default=width)
        fair_share = limits.max_subflows // len(self._waiting)
        # One subflow is no better than the control connection.
        return max(min(wider, fair_share), width) if fair_share > 1 else width

    async def _measure(self) -> float:
        """Returns the node's bytes a second."""
        limits = self._limits
        await self._busy_ticks.wait()
        round_trip = max((each.control.min_round_trip for each in self._waiting), default=0)
        await self._send_for(limits.warm_up_round_trips * round_trip - limits.tick_seconds)
        seconds, size = self._busy_seconds, self._busy_bytes
        await self._send_for(max(limits.sample_round_trips * round_trip, limits.min_sample_seconds))
        await self._busy_ticks.wait_until(
            lambda: self._busy_bytes >= size + limits.min_sample_bytes
        )
        return (self._busy_bytes - size) / (self._busy_seconds - seconds)

    async def _send_for(self, seconds: float) -> None:
        until = self._busy_seconds + seconds
        await self._busy_ticks.wait_until(lambda: self._busy_seconds >= until)
