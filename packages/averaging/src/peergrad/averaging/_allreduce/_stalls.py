"""Life is not progress: a member that owes data must send some, whatever its heartbeats say."""

import asyncio
from collections import Counter
from collections.abc import Mapping

from peergrad.averaging._allreduce._chunk_stream import ChunkStream
from peergrad.averaging._errors import ExchangeError
from peergrad.p2p import PeerId

STALL_SECONDS = 30
# A member that may itself be waiting gets this much longer, so that the blame falls on the cause.
KNOCK_ON_SECONDS = 5
# More than headers. A member's two streams take turns, so data on one excuses the other.
DATA_BYTES = 1024


async def watch_for_stalls(
    values: Mapping[PeerId, ChunkStream], means: Mapping[PeerId, ChunkStream]
) -> None:
    """Raises `ExchangeError` for the first member that stalls. The mappings may still grow."""
    # Ticks are counted, not seconds, so that a stall of our own loop is blamed on nobody.
    silent_ticks: Counter[ChunkStream] = Counter()
    while True:
        await asyncio.sleep(1)
        progress = {each: each.take_progress() for each in [*values.values(), *means.values()]}
        sending = {each.stream.peer_id for each, size in progress.items() if size > DATA_BYTES}
        # Means are late whenever values for their reducer are, so they get longer.
        for channels, limit in (values, STALL_SECONDS), (means, 2 * STALL_SECONDS):
            for member, channel in channels.items():
                is_silent = channel.owed and not progress[channel] and member not in sending
                silent_ticks[channel] = silent_ticks[channel] + 1 if is_silent else 0
                if silent_ticks[channel] >= limit:
                    raise ExchangeError(f"{member} sent no data for {limit} s", member)
