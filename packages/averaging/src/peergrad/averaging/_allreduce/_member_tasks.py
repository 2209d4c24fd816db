"""Each task of a round deals with one member, which gets the blame if the task fails."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from peergrad.averaging._errors import AllReduceError, CodecError
from peergrad.p2p import PeerId
from peergrad.utils import AcyclicTaskGroup, DeadlineError, PeergradError, ProtocolError, UsageError


class MemberTasks(AcyclicTaskGroup):
    """It is a task group that turns a member's faults into `AllReduceError`."""

    def spawn(self, member: PeerId, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.create_task(_blaming(member, work))
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.
        return task


async def await_each(
    members: Iterable[PeerId],
    step: Callable[[PeerId], Coroutine[Any, Any, None]],
    *,
    seconds: float,
    what: str,
) -> None:
    """Runs `step` for one member after another, and blames the one at which the time runs out."""
    try:
        async with asyncio.timeout(seconds):
            for member in members:
                await _blaming(member, step(member))
    except TimeoutError:
        raise blame(member, f"it sent {what} for {seconds:g} s") from None


def blame(member: PeerId, cause: Exception | str) -> AllReduceError:
    return AllReduceError(f"{member} broke the all-reduce: {cause}", member)


def most_telling(errors: BaseException) -> AllReduceError | UsageError:
    """Returns the caller's own fault if there is one, or else one that names a culprit."""
    if isinstance(errors, BaseExceptionGroup):
        return max(
            map(most_telling, errors.exceptions),
            key=lambda each: 2 if isinstance(each, UsageError) else each.culprit is not None,
        )
    assert isinstance(errors, AllReduceError | UsageError)
    return errors


async def _blaming(member: PeerId, work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except (CodecError, AllReduceError):
        raise
    except (ProtocolError, DeadlineError) as error:
        raise blame(member, error) from None
    except PeergradError as error:
        # A reset says nothing about who began it, and a dead peer drops out by itself.
        raise AllReduceError(str(error)) from None
