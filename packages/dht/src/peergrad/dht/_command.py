"""`peergrad-dht`: a node that does nothing but let others join, hold records and relay."""

import argparse
import contextlib
import logging
import signal
import sys
import time
from collections.abc import Sequence
from ipaddress import ip_address

from peergrad.dht._blocking import DHT
from peergrad.dht._dht import DEFAULT_REPLICAS
from peergrad.p2p import Address, NodeOptions, RelayLimits, add_node_flags, node_options_from
from peergrad.utils import PeergradError, UsageError, require_int, require_number

logger = logging.getLogger("peergrad.dht")

STATUS_SECONDS = 30.0
SIGNAL_CHECK_SECONDS = 0.2
_EXIT_FAILED, _EXIT_MISUSED = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), _start(options) as dht:
            print(_invitation(dht.addresses, options), flush=True)
            _report_for_ever(dht)
    except PeergradError as error:
        print(f"peergrad-dht: {error}", file=sys.stderr)
        return _EXIT_MISUSED if isinstance(error, UsageError) else _EXIT_FAILED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="peergrad-dht",
        description="Run a seed node, through which peers join. SIGTERM or Ctrl-C stops it.",
        epilog="With no --listen and no --initial-peers, it listens on loopback only.",
    )
    add_node_flags(parser)
    parser.add_argument(
        "--initial-peers",
        nargs="+",
        action="extend",
        metavar="ADDRESS",
        help="peers of an existing swarm to join",
    )
    parser.add_argument(
        "--relay-peers",
        type=int,
        default=RelayLimits().reservations,
        metavar="N",
        help="how many peers behind NAT to relay for, up to 512; 0 for none (default: %(default)s)",
    )
    parser.add_argument(
        "--relay-megabits",
        type=float,
        metavar="RATE",
        help="the Mbit/s that relaying may use in all (default: no limit)",
    )
    parser.add_argument(
        "--replicas",
        type=int,
        default=DEFAULT_REPLICAS,
        metavar="N",
        help="the nodes that hold each key, as the other peers have it (default: %(default)s)",
    )
    return parser


def _start(options: argparse.Namespace) -> DHT:
    node_options = node_options_from(options) | NodeOptions(relaying=_relay_limits(options))
    return DHT(options.initial_peers or (), replicas=options.replicas, **node_options)


def _relay_limits(options: argparse.Namespace) -> RelayLimits | bool:
    if not require_int("--relay-peers", options.relay_peers, minimum=0):
        return False
    rate = options.relay_megabits
    bandwidth = None if rate is None else require_number("--relay-megabits", rate) * 1e6 / 8
    try:
        return RelayLimits(reservations=options.relay_peers, bandwidth=bandwidth)
    except UsageError as error:
        raise UsageError(f"--relay-peers: {error}") from None


def _invitation(addresses: Sequence[Address], options: argparse.Namespace) -> str:
    useful = [address for address in addresses if not address.is_loopback] or addresses
    if not useful:
        raise UsageError("--listen names no address, so nobody could join")
    lines = ["Join through:", *(f"  {address}" for address in useful)]
    if useful[0].is_loopback:
        lines.append("That is local only: for other machines to join, add --listen 0.0.0.0:4001.")
    elif all(map(_is_private, useful)):
        lines.append(
            "That works on the local network only. For the internet, forward the port and add "
            "--announce PUBLIC_HOST:PORT."
        )
    if options.identity is None:
        lines.append("The address changes at each start. To keep it, add --identity seed.key.")
    return "\n".join(lines)


def _is_private(address: Address) -> bool:
    return address.kind.startswith("ip") and not ip_address(address.host).is_global


def _report_for_ever(dht: DHT) -> None:
    reported = 0, 0, 0
    while True:
        # In short sleeps, since a signal that goes to another thread does not end one.
        for _ in range(int(STATUS_SECONDS / SIGNAL_CHECK_SECONDS)):
            time.sleep(SIGNAL_CHECK_SECONDS)
        usage = dht.node.relay_usage
        status = len(dht.node.peers), usage.reservations, usage.bytes_relayed // 10**6
        if status != reported:
            logger.info("connected peers: %d; relaying for %d, %d MB so far", *status)
            reported = status
