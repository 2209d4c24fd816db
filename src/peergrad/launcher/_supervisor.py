"""Runs scripts until they have ended for good, and passes signals on to them."""

import logging
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from peergrad.launcher._guard import Guard
from peergrad.launcher._output import output_environment
from peergrad.launcher._restarts import RestartPolicy

logger = logging.getLogger("peergrad.launcher")

POLL_SECONDS = 0.05
NOTICE_SECONDS = 30.0
# A shell gives this plus the signal's number as the status of a process that the signal has ended.
SIGNAL_STATUS = 128
_PASSED_ON = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Script:
    """It is running, waiting to start, or has ended for good with a `status`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        max_restarts: int,
        stdout: int | None,
    ) -> None:
        self.name = name
        self._command = command
        self._environment = {**output_environment(), **environment}
        self._stdout = stdout
        self._policy = RestartPolicy(max_restarts)
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()
        self._start_at = time.monotonic()
        self._is_stopping = False
        self.status: int | None = None

    def poll(self) -> None:
        if self._process is not None:
            if (code := self._process.poll()) is not None:
                self.close()
                self._note_end(code)
        elif self.status is None and time.monotonic() >= self._start_at:
            self._start()

    def stop(self, number: signal.Signals) -> None:
        """Only the script itself gets the signal, so that its workers last while it saves."""
        self._is_stopping = True
        if self._process is None:
            self.status = SIGNAL_STATUS + number if self.status is None else self.status
        elif sys.platform != "win32" or number != signal.SIGINT:  # Its console has told it.
            self._process.send_signal(number)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def close(self) -> None:
        """Ends the present process, and all that it has started."""
        self._cleanup.close()
        self._process = None

    def _start(self) -> None:
        guard = Guard()
        self._cleanup.callback(guard.close)
        # In a session of its own, it gets a Ctrl-C only once, from us.
        process = subprocess.Popen(
            self._command,
            env=self._environment | guard.mark,
            stdout=self._stdout,
            start_new_session=True,
        )
        self._process = self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        guard.add_session(process.pid)

    def _note_end(self, code: int) -> None:
        now, status = time.monotonic(), code if code >= 0 else SIGNAL_STATUS - code
        end = f"ended with status {code}" if code >= 0 else f"was ended by signal {-code}"
        if self._is_stopping or not self._policy.is_crash(status):
            self.status = status
        elif (pause := self._policy.pause_after_crash(now - self._start_at)) is not None:
            self._start_at = now + pause
            logger.info("%s %s, and starts again in %g s (%s)", self.name, end, pause, self._policy)
        else:
            self.status = status
            logger.info("%s %s, and is not started again", self.name, end)


def supervise(scripts: Sequence[Script]) -> int:
    """Returns the status of the first script that fails, which stops the others, or else 0."""
    failure, stopper = 0, _Stopper(scripts)
    with ExitStack() as stack:
        signals = stack.enter_context(_collecting_signals())
        for script in scripts:
            stack.callback(script.close)
        while any(script.status is None for script in scripts):
            time.sleep(POLL_SECONDS)
            while signals:
                stopper.pass_on(signals.popleft())
            for script in scripts:
                script.poll()
                if script.status and not failure:
                    failure = script.status
                    if len(scripts) > 1 and not stopper.has_asked:
                        logger.info("%s has failed, so the others are stopped", script.name)
                    stopper.stop()
            stopper.report()
    return failure


class _Stopper:
    """Passes each signal on once, and leaves the scripts all the time that they take to save."""

    def __init__(self, scripts: Sequence[Script]) -> None:
        self._scripts = scripts
        self._report_at: float | None = None
        self._sent: set[signal.Signals] = set()

    @property
    def has_asked(self) -> bool:
        return bool(self._sent)

    def pass_on(self, number: signal.Signals) -> None:
        """Only Ctrl-C kills, since some tools send SIGTERM to a process and to its group too."""
        if self.has_asked and number == signal.SIGINT:
            for script in self._scripts:
                script.kill()
        elif number not in self._sent:
            self._sent.add(number)
            self._report_at = self._report_at or time.monotonic() + NOTICE_SECONDS / 10
            for script in self._scripts:
                script.stop(number)

    def stop(self) -> None:
        if not self.has_asked:
            self.pass_on(signal.SIGTERM)

    def report(self) -> None:
        running = ", ".join(script.name for script in self._scripts if script.status is None)
        if running and self._report_at is not None and time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + NOTICE_SECONDS
            logger.info("waiting for %s to end; Ctrl-C now kills it", running)


@contextmanager
def _collecting_signals() -> Iterator[deque[signal.Signals]]:
    received: deque[signal.Signals] = deque()
    with ExitStack() as stack:
        for number in _PASSED_ON:
            if (before := signal.getsignal(number)) != signal.SIG_IGN:  # As `nohup` leaves SIGHUP.
                signal.signal(number, lambda number, _: received.append(signal.Signals(number)))
                stack.callback(signal.signal, number, before)
        yield received
