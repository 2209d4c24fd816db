"""The demo's arguments, its run from start to end, and its verdict."""

import argparse
import asyncio
from collections.abc import Sequence
from pathlib import Path

from peergrad.demo._display import Display, show_outcome
from peergrad.demo._messages import Job, Outcome
from peergrad.demo._processes import run_peers
from peergrad.demo._text import read_text
from peergrad.dht import AsyncDHT
from peergrad.utils import PeergradError, UsageError, require_int

MAX_PEERS = 64


class DemoFailedError(PeergradError):
    pass


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="text to train on (default: the source of Python's standard library)",
    )
    parser.add_argument("--peers", type=int, default=4, help="processes (default: %(default)s)")
    parser.add_argument(
        "--steps", type=int, default=350, help="global steps (default: %(default)s)"
    )
    parser.set_defaults(run=_run)


def check(outcomes: Sequence[Outcome]) -> None:
    if len({outcome.digest for outcome in outcomes}) > 1:
        raise DemoFailedError("the peers ended with different weights")
    if not all(outcome.loss_after < outcome.loss_before for outcome in outcomes):
        raise DemoFailedError("the held-out loss did not fall")


def _run(options: argparse.Namespace) -> None:
    require_int("--steps", options.steps, minimum=1)
    if require_int("--peers", options.peers, minimum=1) > MAX_PEERS:
        raise UsageError(f"--peers must be at most {MAX_PEERS}, since each is a process")
    text = read_text(options.data)
    source = ", ".join(map(str, options.data)) or "Python's standard library"
    print(f"Starting {options.peers} peers on {len(text):,} bytes of {source}", flush=True)
    outcomes = asyncio.run(_train(text, options.peers, options.steps))
    show_outcome(outcomes)
    check(outcomes)
    print("All peers hold the same weights, and the loss fell.")


async def _train(text: bytes, peers: int, steps: int) -> list[Outcome]:
    # This process is only the first node of the DHT. It takes no part in the training.
    async with AsyncDHT() as seed:
        address = str(seed.addresses[0])
        jobs = [Job(index=i, peers=peers, steps=steps, seed_address=address) for i in range(peers)]
        with Display(peers, steps) as display:
            return await run_peers(jobs, text, display.update)
