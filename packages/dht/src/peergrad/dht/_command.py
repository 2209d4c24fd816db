"""Runs `peergrad seed` and `peergrad-dht`: a node that admits peers, stores and relays."""

import argparse
import contextlib
import logging
import signal
import sys
import time
from collections.abc import Sequence
from ipaddress import ip_address

from peergrad.dht._api._blocking import DHT
from peergrad.dht._api._dht import DEFAULT_REPLICAS
from peergrad.p2p import Address, NodeOptions, RelayLimits, add_node_flags, node_options_from
from peergrad.utils import UsageError, require_int, require_number, run_command

logger = logging.getLogger("peergrad.dht")

MAX_MEGABITS = 10**9
STATUS_SECONDS = 30.0
SIGNAL_CHECK_SECONDS = 0.2


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("peergrad-dht", configure_seed_command, arguments)


def configure_seed_command(parser: argparse.ArgumentParser) -> None:
    """Makes `parser` that of the seed's command, for `peergrad.utils.run_command`."""
    parser.description = "Run a seed node, through which peers join. SIGTERM or Ctrl-C stops it."
    parser.epilog = (
        "With no --listen and no --initial-peers, it listens on loopback only. "
        "Beyond that it needs a secret, a token or --open."
    )
    add_node_flags(parser)
    parser.add_argument(
        "--initial-peers",
        nargs="+",
        action="extend",
        metavar="ADDRESS",
        help="peers of an existing swarm to join, or files that list them",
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
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), _start(flags) as dht:
        _invite(dht.addresses, flags)
        logging.getLogger("peergrad").setLevel(logging.INFO)
        _report_for_ever(dht)


def _start(flags: argparse.Namespace) -> DHT:
    seeds = Address.parse_all(flags.initial_peers or ())
    if flags.initial_peers and not seeds:
        raise UsageError("--initial-peers names no address; to start a new swarm, leave it out")
    options = node_options_from(flags) | NodeOptions(act_as_relay=_relay_limits(flags))
    return DHT(seeds, replicas=flags.replicas, **options)


def _relay_limits(flags: argparse.Namespace) -> RelayLimits | bool:
    if not require_int("--relay-peers", flags.relay_peers, minimum=0):
        return False
    bandwidth = None
    if (rate := flags.relay_megabits) is not None:
        bandwidth = require_number("--relay-megabits", rate, maximum=MAX_MEGABITS) * 1e6 / 8
    try:
        return RelayLimits(reservations=flags.relay_peers, bandwidth=bandwidth)
    except UsageError as error:
        raise UsageError(f"--relay-peers: {error}") from None


def _invite(addresses: Sequence[Address], flags: argparse.Namespace) -> None:
    """Only the addresses go to standard output, so that `> FILE` makes an address file."""
    useful = [address for address in addresses if not address.is_loopback] or addresses
    if not useful:
        raise UsageError("--listen names no address, so nobody could join")
    print(*useful, sep="\n", flush=True)
    lines = ["Peers join by passing that as --initial-peers."]
    if useful[0].is_loopback:
        lines.append(
            "It is local only: for other machines to join, add --listen 0.0.0.0:4001 and a secret."
        )
    elif all(map(_is_private, useful)):
        lines.append(
            "It works on the local network only. For the internet, forward the port and add "
            "--announce PUBLIC_HOST:PORT."
        )
    if flags.identity is None:
        lines.append("The address changes at each start. To keep it, add --identity seed.key.")
    print(*lines, sep="\n", file=sys.stderr)


def _is_private(address: Address) -> bool:
    return address.kind.startswith("ip") and not ip_address(address.host).is_global


def _report_for_ever(dht: DHT) -> None:
    reported = 0, 0, 0
    while True:
        # The sleeps are short, since a signal that goes to another thread does not end one.
        for _ in range(int(STATUS_SECONDS / SIGNAL_CHECK_SECONDS)):
            time.sleep(SIGNAL_CHECK_SECONDS)
            dht.core.raise_if_unusable()
        usage = dht.node.relay_usage
        status = len(dht.node.peers), usage.reservations, usage.bytes_relayed // 10**6
        if status != reported:
            logger.info("connected peers: %d; relaying for %d, %d MB so far", *status)
            reported = status
