"""This module reads the monitor's flags, and runs it until it is stopped."""

import argparse
import contextlib
import logging
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from peergrad.dht import DHT
from peergrad.monitor._socket import DEFAULT_HOST, DEFAULT_PORT, open_socket
from peergrad.p2p import Address, AsyncNode, add_node_flags, node_options_from
from peergrad.utils import UsageError, deferring_signals, require_int, require_name, require_number

if TYPE_CHECKING:
    from peergrad.monitor._monitor import Monitor
    from peergrad.monitor._storage._store import CheckpointStore

CHECKPOINT_SECONDS, KEPT_CHECKPOINTS = 600.0, 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It is never counted as a trainer. SIGTERM or Ctrl-C stops it."
    parser.add_argument("--run-id", required=True, metavar="RUN", help="as the trainers have it")
    parser.add_argument(
        "--initial-peers",
        required=True,
        nargs="+",
        action="extend",
        metavar="ADDRESS",
        help="peers of the swarm, or files that list them",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        help="of the page; 0 for any (default: %(default)s)",
    )
    parser.add_argument(
        "--host",
        default=DEFAULT_HOST,
        help="where to serve the page, which has no password (default: %(default)s)",
    )
    parser.add_argument(
        "--checkpoint-dir",
        type=Path,
        metavar="FOLDER",
        help="save checkpoints and charts there",
    )
    parser.add_argument(
        "--checkpoint-every",
        type=float,
        metavar="SECONDS",
        help=f"how often (default: {CHECKPOINT_SECONDS:g})",
    )
    parser.add_argument(
        "--checkpoint-keep",
        type=int,
        metavar="N",
        help=f"how many of the latest to keep (default: {KEPT_CHECKPOINTS})",
    )
    add_node_flags(parser)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    run_id = require_name("--run-id", flags.run_id)
    if not (seeds := Address.parse_all(flags.initial_peers)):
        raise UsageError("--initial-peers names no address")
    options = node_options_from(flags)
    AsyncNode(seeds, **options)  # Never started: it checks the options before any socket opens.
    every, keep = _checkpoint_flags(flags)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("peergrad.monitor").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), open_socket(flags.port, flags.host) as listener:
        folder = flags.checkpoint_dir
        store = None if folder is None else _claim_store(folder, flags.run_id, every, keep)
        with DHT(seeds, **options) as dht:
            # While torch loads numpy, it drops a `KeyboardInterrupt` and goes on.
            with deferring_signals():
                monitor = import_monitor()
            dht.node.run(_serve(monitor(dht.core, run_id, listener, store)))


def import_monitor() -> "type[Monitor]":
    """Loads torch, which takes seconds."""
    from peergrad.monitor._monitor import Monitor

    return Monitor


def _checkpoint_flags(flags: argparse.Namespace) -> tuple[float, int]:
    """Returns the seconds between checkpoints, and how many to keep."""
    every, keep = flags.checkpoint_every, flags.checkpoint_keep
    if flags.checkpoint_dir is None and (every is not None or keep is not None):
        raise UsageError("to save checkpoints, name a folder with --checkpoint-dir")
    every = CHECKPOINT_SECONDS if every is None else require_number("--checkpoint-every", every)
    keep = KEPT_CHECKPOINTS if keep is None else require_int("--checkpoint-keep", keep, minimum=1)
    return every, keep


def _claim_store(folder: Path, run_id: str, seconds_between: float, keep: int) -> "CheckpointStore":
    with deferring_signals():  # This import loads torch too.
        from peergrad.monitor._storage._store import CheckpointStore

    return CheckpointStore(folder, run_id, seconds_between=seconds_between, keep=keep)


async def _serve(monitor: "Monitor") -> None:
    async with monitor:
        print(f"The monitor is at {monitor.url}", flush=True)
        await monitor.wait_closed()
