"""Starting the peer processes, hearing from them, and making sure that none is left behind."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Sequence

from peergrad.demo._messages import Job, Outcome, Progress, decode, encode
from peergrad.utils import PeerError


async def run_peers(
    jobs: Sequence[Job], text: bytes, on_progress: Callable[[Progress], None]
) -> list[Outcome]:
    processes: list[Process] = []
    followers: list[asyncio.Task[Outcome]] = []
    try:
        for job in jobs:
            processes.append(process := await _start(job, len(text)))
            followers.append(asyncio.create_task(_follow(job, process, text, on_progress)))
        return await asyncio.gather(*followers)
    finally:
        for follower in followers:
            follower.cancel()
        await asyncio.gather(*followers, return_exceptions=True)
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        for process in processes:
            await process.communicate()


async def _start(job: Job, text_bytes: int) -> Process:
    threads = max((os.cpu_count() or 1) // job.peers, 1)
    return await asyncio.create_subprocess_exec(
        # -P keeps files in the working directory from shadowing modules.
        *(sys.executable, "-P", "-m", "peergrad.demo._peer", encode(job), str(text_bytes)),
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | {"OMP_NUM_THREADS": str(min(threads, 4))},
        start_new_session=True,  # Ctrl-C reaches only us, and we end the peers.
    )


async def _follow(
    job: Job, process: Process, text: bytes, on_progress: Callable[[Progress], None]
) -> Outcome:
    assert process.stdin is not None
    assert process.stdout is not None
    process.stdin.write(text)
    async for line in process.stdout:
        match decode(line):
            case Progress() as progress:
                on_progress(progress)
            case Outcome() as outcome:
                return outcome
    raise PeerError(f"peer {job.index + 1} ended early, with exit status {await process.wait()}")
