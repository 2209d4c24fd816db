"""Decides whether a script that has ended starts again, and when. It has no clock."""

# Python and argparse end with this for a mistake in the arguments, which no restart would mend.
MISUSE_STATUS = 2
FIRST_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 300.0
# A script that has run for this long was sound, so its crash is the first of a new row.
SOUND_SECONDS = 600.0


class RestartPolicy:
    """Allows so many restarts in a row, each after twice the pause of the last."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._restarts = 0
        self._pause = FIRST_PAUSE_SECONDS

    @staticmethod
    def is_crash(status: int) -> bool:
        return status not in (0, MISUSE_STATUS)

    def pause_after_crash(self, seconds_run: float) -> float | None:
        """Returns None if there is to be no restart."""
        if seconds_run >= SOUND_SECONDS:
            self._restarts, self._pause = 0, FIRST_PAUSE_SECONDS
        if self._restarts == self._max_restarts:
            return None
        self._restarts += 1
        pause, self._pause = self._pause, min(2 * self._pause, MAX_PAUSE_SECONDS)
        return pause

    def __str__(self) -> str:
        return f"restart {self._restarts} of {self._max_restarts}"
