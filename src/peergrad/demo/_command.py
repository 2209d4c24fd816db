"""The demo's arguments, its run from start to end, and its verdict."""

import argparse
import asyncio
from pathlib import Path

from peergrad.demo._chaos import Chaos
from peergrad.demo._display import Display, show_outcomes
from peergrad.demo._messages import Job
from peergrad.demo._plans import CODECS, STRATEGIES
from peergrad.demo._swarm import Result, Swarm
from peergrad.demo._text import read_text
from peergrad.dht import AsyncDHT
from peergrad.utils import PeergradError, UsageError, require_int, require_number

MAX_PEERS = 64
CHAOS_SECONDS = 4.0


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
        "--steps", type=int, default=350, help="optimizer steps (default: %(default)s)"
    )
    parser.add_argument(
        "--strategy",
        choices=STRATEGIES,
        default="synchronous",
        help="what the peers average, and when (default: %(default)s)",
    )
    parser.add_argument(
        "--codec", choices=CODECS, default="none", help="how it travels (default: %(default)s)"
    )
    parser.add_argument(
        "--chaos",
        type=float,
        nargs="?",
        const=CHAOS_SECONDS,
        metavar="SECONDS",
        help="kill a random peer and start a new one, about this often (default: %(const)g)",
    )
    parser.set_defaults(run=_run)


def conclude(result: Result) -> str:
    """Returns the closing line, or raises if the run failed a check."""
    outcomes = result.outcomes.values()
    if len({outcome.digest for outcome in outcomes}) > 1:
        raise DemoFailedError("the peers ended with different weights")
    if not all(outcome.held_out_loss < result.loss_before for outcome in outcomes):
        raise DemoFailedError("the held-out loss did not fall")
    if not result.kills:
        return "All peers hold the same weights, and the loss fell."
    killed = "1 peer was" if result.kills == 1 else f"{result.kills} peers were"
    return f"{killed} killed and replaced. All peers hold the same weights, and the loss fell."


def _run(options: argparse.Namespace) -> None:
    require_int("--steps", options.steps, minimum=1)
    if require_int("--peers", options.peers, minimum=1) > MAX_PEERS:
        raise UsageError(f"--peers must be at most {MAX_PEERS}, since each is a process")
    if options.strategy == "powersgd" and options.codec != "none":
        raise UsageError("--strategy powersgd compresses in its own way, and takes no --codec")
    chaos = None if options.chaos is None else _plan_chaos(options.peers, options.chaos)
    text = read_text(options.data)
    source = ", ".join(map(str, options.data)) or "Python's standard library"
    print(f"Starting {options.peers} peers on {len(text):,} bytes of {source}", flush=True)
    result = asyncio.run(_train(text, options, chaos))
    show_outcomes(result.loss_before, result.outcomes)
    closing_line = conclude(result)
    if chaos and not result.kills:
        closing_line += " The run ended before any peer was killed; give it more --steps."
    print(closing_line)


def _plan_chaos(peers: int, mean_seconds: float) -> Chaos:
    if peers < 2:
        raise UsageError("--chaos needs at least 2 peers, so that one can keep the state")
    return Chaos(peers=peers, mean_seconds=require_number("--chaos", mean_seconds))


async def _train(text: bytes, options: argparse.Namespace, chaos: Chaos | None) -> Result:
    # This process is only the first node of the DHT, and takes no part in the training. It is
    # never killed, so a replacement can always join through it.
    async with AsyncDHT() as seed:
        job = Job(
            number=1,
            peers=options.peers,
            min_peers=chaos.survivors if chaos else options.peers,
            steps=options.steps,
            strategy=options.strategy,
            codec=options.codec,
            seed_address=str(seed.addresses[0]),
        )
        with Display(job.peers, job.steps) as display:
            return await Swarm(job, text, display, chaos).run()
