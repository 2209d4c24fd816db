"""This module starts one peer process, reads its messages and kills it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from typing import Self

from peergrad.demo._messages import Message, PeerJob, decode, encode

# The model is too small to gain from more.
MAX_THREADS = 4

if sys.platform == "win32":
    KILLED_STATUS, _CREATION_FLAGS = 1, subprocess.CREATE_NEW_PROCESS_GROUP
else:
    KILLED_STATUS, _CREATION_FLAGS = -signal.SIGKILL, 0


class PeerProcess:
    """Passes each of the peer's messages to `on_message`, and None when it has ended."""

    def __init__(self, process: Process, on_message: Callable[[Message | None], None]) -> None:
        self._process = process
        self._listener = asyncio.create_task(self._listen(on_message))

    @classmethod
    async def start(
        cls, job: PeerJob, text: bytes, on_message: Callable[[Message | None], None]
    ) -> Self:
        threads = max((os.cpu_count() or 1) // job.peers, 1)
        process = await asyncio.create_subprocess_exec(
            # -P keeps files in the working directory from shadowing modules.
            *(sys.executable, "-P", "-m", "peergrad.demo._peer", str(len(text))),
            stdin=PIPE,
            stdout=PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(min(threads, MAX_THREADS))},
            # Ctrl-C reaches only us, and we end the peers.
            start_new_session=True,
            creationflags=_CREATION_FLAGS,
        )
        peer = cls(process, on_message)
        peer._send(f"{encode(job)}\n".encode())  # Not an argument, since it holds the secret.
        peer._send(text)
        return peer

    def begin(self) -> None:
        self._send(b"\n")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def wait(self) -> int:
        """Returns the exit status, which is negative for a signal."""
        await asyncio.shield(self._listener)  # So that a wait cut short by Ctrl-C can be repeated.
        return await self._process.wait()

    def _send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(data)

    async def _listen(self, on_message: Callable[[Message | None], None]) -> None:
        assert self._process.stdout is not None
        try:
            async for line in self._process.stdout:
                if line.endswith(b"\n"):  # A kill may cut the last one short.
                    on_message(decode(line))
        finally:
            on_message(None)
