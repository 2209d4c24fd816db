"""Runs an event loop whose clock jumps to the next timer whenever every task is waiting."""

import asyncio
import selectors
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVarTuple

from peergrad.utils import UsageError

Ts = TypeVarTuple("Ts")


class DeadlockError(UsageError):
    """Every task is waiting and no timer is set, so nothing can ever happen again."""


class Process:
    """Groups tasks and timers so that they can be stopped together, as by SIGSTOP."""

    def __init__(self, context: Context) -> None:
        self.frozen = False
        self._held: list[tuple[Callable[[], None], Context]] = []
        self._context = context
        context.run(current_process.set, self)

    def new_context(self) -> Context:
        """Returns a context in which tasks and timers belong to this process."""
        return self._context.copy()

    def call_soon(self, callback: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_soon(callback, context=self.new_context())

    def hold(self, callback: Callable[[], None], context: Context) -> None:
        """Keeps a callback that came due until `thaw`."""
        assert self.frozen
        self._held.append((callback, context))

    def thaw(self) -> None:
        self.frozen = False
        held, self._held = self._held, []
        for callback, context in held:
            asyncio.get_running_loop().call_soon(callback, context=context)


# Tasks and timers inherit their creator's context, and with it their process.
current_process: ContextVar[Process | None] = ContextVar("current_process", default=None)


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Sleeps and timeouts cost no real time. It hears neither sockets nor other threads."""

    def __init__(self) -> None:
        self._jumping_selector = _JumpingSelector()
        super().__init__(self._jumping_selector)

    def time(self) -> float:
        return self._jumping_selector.now

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        wrapped = _FreezableCallback(callback, args, context)
        wrapped.handle = super().call_soon(wrapped, context=wrapped.context)
        return wrapped.handle

    def call_at(
        self,
        when: float,
        callback: Callable[[*Ts], object],
        *args: *Ts,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        wrapped = _FreezableCallback(callback, args, context)
        wrapped.handle = timer = super().call_at(when, wrapped, context=wrapped.context)
        return timer


class _FreezableCallback:
    """Holds a callback back while its process is frozen."""

    __slots__ = ("args", "callback", "context", "handle")
    handle: asyncio.Handle

    def __init__(
        self, callback: Callable[..., object], args: tuple[Any, ...], context: Context | None
    ) -> None:
        self.callback, self.args = callback, args
        self.context = copy_context() if context is None else context

    def __call__(self) -> None:
        process = current_process.get()
        if process is not None and process.frozen:
            process.hold(self, self.context)
        elif not self.handle.cancelled():
            del self.handle  # That breaks the cycle, so the arguments are freed at once.
            self.callback(*self.args)


class _JumpingSelector(selectors.SelectSelector):
    """Moves the clock on where a real selector would wait."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise DeadlockError("deadlock: every task is waiting, and no timer is set")
        self.now += timeout
        return []
