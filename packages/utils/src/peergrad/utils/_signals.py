"""Decides when Ctrl-C, and the user's own signal handlers, may cut work short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# Terminals, spot machines and job schedulers send these, and handlers often save a checkpoint.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Python's handlers run when the block ends. A signal that has none acts as it always does."""
    with ExitStack() as deferred, ExitStack() as replaced:
        # Handlers run only on the main thread, so no other needs to be guarded.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                replaced.callback(signal.signal, number, handler)
                signal.signal(number, lambda *how, run=handler: deferred.callback(run, *how))
        yield


@contextmanager
def until_ctrl_c() -> Iterator[None]:
    """Ctrl-C ends the block, and only the block, even if the program ignores it otherwise."""
    with suppress(KeyboardInterrupt), ExitStack() as replaced:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            replaced.callback(signal.signal, signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
