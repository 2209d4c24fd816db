"""Tells the user how a long download is going, which would otherwise look like a hang."""

import logging

from peergrad.utils import Clock

logger = logging.getLogger("peergrad.optim")

INTERVAL_SECONDS = 10.0


class DownloadNotices:
    """An `on_progress` for one download. It logs warnings, which show with no logging set up."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last: tuple[float, int] | None = None

    def __call__(self, done: int, size: int) -> None:
        now = self._clock()
        if self._last is None or done < self._last[1]:  # The donors may offer another step.
            self._last = now, done
        seconds, gained = now - self._last[0], done - self._last[1]
        if seconds >= INTERVAL_SECONDS and done < size:
            self._last = now, done
            left = f"about {(size - done) * seconds / gained:,.0f} s to go" if gained else "stalled"
            logger.warning(
                "downloading the run's state: %s of %s MB, %s",
                f"{done / 1e6:,.1f}",
                f"{size / 1e6:,.1f}",
                left,
            )
