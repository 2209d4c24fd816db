"""This module reads the demo's flags, and runs it from start to end."""

import argparse
import asyncio
import contextlib
from pathlib import Path

from peergrad.demo._chaos import Chaos
from peergrad.demo._display import ProgressDisplay, show_result
from peergrad.demo._guest import GuestDemo
from peergrad.demo._host import HostDemo
from peergrad.demo._invitation import DemoAccess, parse_join
from peergrad.demo._messages import DemoConfig, PeerJob
from peergrad.demo._monitoring import start_monitor
from peergrad.demo._plans import BATCH_SIZE, CODECS, RUN_ID, STAGES, STRATEGIES
from peergrad.demo._supervisor import PeerSupervisor
from peergrad.demo._verdict import DemoResult, conclude
from peergrad.demo.text import name_of_text, read_text
from peergrad.monitor import DEFAULT_PORT, open_socket
from peergrad.p2p import Address, node_options_from
from peergrad.utils import UsageError, race, require_int, require_number

PEERS, MAX_PEERS = 4, 64
CHAOS_SECONDS = 4.0
STEPS = 350
HOST_FLAGS = ("steps", "stages", "strategy", "codec", "listen", "announce", "guests")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="text to train on (default: the source of Python's standard library)",
    )
    parser.add_argument(
        "--peers", type=int, help=f"processes (default: {PEERS}, or two for each stage)"
    )
    parser.add_argument(
        "--chaos",
        type=float,
        nargs="?",
        const=CHAOS_SECONDS,
        metavar="SECONDS",
        help="kill a random peer and start a new one, about this often (default: %(const)g)",
    )
    parser.add_argument(
        "--monitor",
        type=int,
        nargs="?",
        const=DEFAULT_PORT,
        metavar="PORT",
        help="show the run on a web page (default port: %(const)s; 0 for any)",
    )
    parser.add_argument(
        "--checkpoint-dir",
        metavar="FOLDER",
        help="save the run there, so that the same command resumes it",
    )
    parser.add_argument(
        "--join", metavar="ADDRESS", help="add these peers to the demo that printed it"
    )
    parser.add_argument(
        "--secret-file",
        type=Path,
        metavar="FILE",
        help="a file with the secret (default: $PEERGRAD_SECRET, or a new one for other machines)",
    )
    parser.add_argument("--open", action="store_true", help="admit anyone, with no secret")
    host = parser.add_argument_group("for the demo that begins the run")
    host.add_argument("--steps", type=int, help=f"optimizer steps (default: {STEPS})")
    host.add_argument(
        "--stages", type=int, choices=STAGES, help="split the model into a pipeline of so many"
    )
    host.add_argument(
        "--strategy",
        choices=STRATEGIES,
        help=f"what the peers average, and when (default: {STRATEGIES[0]})",
    )
    host.add_argument("--codec", choices=CODECS, help=f"how it travels (default: {CODECS[0]})")
    host.add_argument(
        "--listen", metavar="ADDRESS", help="let other machines join there, such as 0.0.0.0:4001"
    )
    host.add_argument(
        "--announce", metavar="ADDRESS", help="what they must dial instead: a forwarded port"
    )
    host.add_argument("--guests", type=int, metavar="N", help="wait for so many demos to join")
    parser.set_defaults(run=_run, port_mapping=False, relays=None, identity=None, token_file=None)


def _run(flags: argparse.Namespace) -> None:
    if flags.peers is None:
        flags.peers = 2 * flags.stages if flags.stages else PEERS
    if require_int("--peers", flags.peers, minimum=1) > MAX_PEERS:
        raise UsageError(f"--peers must be at most {MAX_PEERS}, since each is a process")
    chaos = None if flags.chaos is None else _plan_chaos(flags.peers, flags.chaos)
    result = asyncio.run(_train(flags, chaos))
    show_result(result)
    closing_line = conclude(result)
    if chaos and not result.kills:
        closing_line += " The run ended before any peer was killed; give it more --steps."
    print(closing_line)


def _plan_chaos(peers: int, mean_seconds: float) -> Chaos:
    if peers < 2:
        raise UsageError("--chaos needs at least 2 peers, so that one can keep the state")
    return Chaos(peers=peers, mean_seconds=require_number("--chaos", mean_seconds))


def _as_host(flags: argparse.Namespace, access: DemoAccess) -> HostDemo:
    config = DemoConfig(
        steps=STEPS if flags.steps is None else require_int("--steps", flags.steps, minimum=1),
        strategy=flags.strategy or STRATEGIES[0],
        codec=flags.codec or CODECS[0],
        target_batch_size=BATCH_SIZE * flags.peers,
        stages=flags.stages or 0,
    )
    if config.stages and config.strategy != STRATEGIES[0]:
        raise UsageError("--stages trains synchronously, and takes no other --strategy")
    if config.stages and flags.peers < (least := config.stages + (flags.chaos is not None)):
        spare = ", and one for --chaos to kill" * (flags.chaos is not None)
        raise UsageError(f"--peers must be at least {least}: one for each stage{spare}")
    if config.strategy == "powersgd" and config.codec != "none":
        raise UsageError("--strategy powersgd compresses in its own way, and takes no --codec")
    return HostDemo(
        config,
        access,
        guests=require_int("--guests", flags.guests or 0, minimum=0),
        listen=None if flags.listen is None else Address.parse(flags.listen),
        announce=None if flags.announce is None else Address.parse(flags.announce),
    )


def _as_guest(flags: argparse.Namespace, access: DemoAccess) -> GuestDemo:
    if given := [name for name in HOST_FLAGS if getattr(flags, name) is not None]:
        raise UsageError(f"--{given[0]} is for the demo that begins the run, not for --join")
    return GuestDemo(parse_join(flags.join), access)


async def _train(flags: argparse.Namespace, chaos: Chaos | None) -> DemoResult:
    access = DemoAccess.from_options(node_options_from(flags))
    side = _as_host(flags, access) if flags.join is None else _as_guest(flags, access)
    text = read_text(flags.data)
    async with contextlib.AsyncExitStack() as stack:
        page = None if flags.monitor is None else stack.enter_context(open_socket(flags.monitor))
        await stack.enter_async_context(side.dht)
        job = PeerJob(
            config=await side.share_config(),
            number=1,
            peers=flags.peers,
            min_peers=chaos.survivors if chaos else flags.peers,
            seeds=list(map(str, side.seeds)),
            secret=side.access.secret,
            is_open=side.access.is_open,
            checkpoint_dir=flags.checkpoint_dir,
        )
        source = name_of_text(flags.data)
        peers = "1 peer" if job.peers == 1 else f"{job.peers} peers"
        print(f"Starting {peers} on {len(text):,} bytes of {source}", flush=True)
        with ProgressDisplay(job.peers, job.config.steps) as display:
            async with PeerSupervisor(job, text, display, chaos) as supervisor:
                if page:
                    await start_monitor(side.dht, RUN_ID, page)
                await supervisor.assemble()
                await race(side.wait_to_begin(), side.dht.wait_closed())
                outcomes = await supervisor.train()
                # Our peers stay meanwhile, for a late guest to load the state from.
                others = await side.exchange_digests(outcomes[min(outcomes)].digest)
        return DemoResult(outcomes=outcomes, kills=supervisor.kills, other_digests=others)
