"""`peergrad-dht`: a node that does nothing but let others join, and hold records."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path

from peergrad.dht._blocking import DHT
from peergrad.dht._dht import DEFAULT_REPLICAS
from peergrad.p2p import Address, TokenAdmission
from peergrad.utils import PeergradError, UsageError

logger = logging.getLogger("peergrad.dht")

SECRET_VARIABLE = "PEERGRAD_SECRET"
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
        epilog=f"Without --secret-file, the secret is ${SECRET_VARIABLE}, if that is set.",
        allow_abbrev=False,  # Or `--secret WORD` would print the word, as a missing file's name.
    )
    for flag, text in {
        "--listen": "where to accept connections, such as 0.0.0.0:4001 (default: loopback)",
        "--announce": "what peers must dial instead, such as a forwarded port",
        "--initial-peers": "peers of an existing swarm to join",
    }.items():
        parser.add_argument(flag, nargs="+", action="extend", metavar="ADDRESS", help=text)
    for flag, text in {
        "--identity": "a key file, made if missing, which keeps the peer id over restarts",
        "--secret-file": "admit only peers that have the secret in this file",
        "--token-file": "this node's token; admit only peers with one from the same organiser",
    }.items():
        parser.add_argument(flag, type=Path, metavar="FILE", help=text)
    parser.add_argument(
        "--replicas",
        type=int,
        default=DEFAULT_REPLICAS,
        metavar="N",
        help="the nodes that hold each key, as the other peers have it (default: %(default)s)",
    )
    return parser


def _start(options: argparse.Namespace) -> DHT:
    secret = options.secret_file or os.environ.get(SECRET_VARIABLE)
    if isinstance(secret, str) and not secret.strip():
        raise UsageError(f"${SECRET_VARIABLE} is empty; set it to the secret, or unset it")
    return DHT(
        options.initial_peers or (),
        listen=options.listen,
        announce=options.announce or (),
        identity=options.identity,
        secret=secret,
        admission=TokenAdmission(options.token_file) if options.token_file else None,
        replicas=options.replicas,
    )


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
    reported = 0
    while True:
        # In short sleeps, since a signal that goes to another thread does not end one.
        for _ in range(int(STATUS_SECONDS / SIGNAL_CHECK_SECONDS)):
            time.sleep(SIGNAL_CHECK_SECONDS)
        if (count := len(dht.node.peers)) != reported:
            logger.info("connected peers: %d", reported := count)
