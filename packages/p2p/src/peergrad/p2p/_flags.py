"""A node's options as command-line flags, so that every command spells them the same way."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from peergrad.p2p._options import NodeOptions
from peergrad.p2p._token_admission import TokenAdmission
from peergrad.utils import UsageError

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

SECRET_VARIABLE = "PEERGRAD_SECRET"


def add_node_flags(parser: "ArgumentParser") -> None:
    """Adds `--listen`, `--announce`, `--relays`, `--identity`, `--secret-file`, `--token-file`."""
    parser.allow_abbrev = False  # Or `--secret WORD` would print the word, as a file's name.
    for flag, text in {
        "--listen": "where to accept connections, such as 0.0.0.0:4001",
        "--announce": "what peers must dial instead, such as a forwarded port",
        "--relays": "relays outside the swarm to hold a place at",
    }.items():
        parser.add_argument(flag, nargs="+", action="extend", metavar="ADDRESS", help=text)
    for flag, text in {
        "--identity": "a key file, made if missing, which keeps the peer id over restarts",
        "--secret-file": f"a file with the swarm's secret (default: ${SECRET_VARIABLE}, if set)",
        "--token-file": "this node's token; admit only peers with one from the same organiser",
    }.items():
        parser.add_argument(flag, type=Path, metavar="FILE", help=text)


def node_options_from(flags: "Namespace") -> NodeOptions:
    """Turns what `add_node_flags` added into keywords for `Node` or `DHT`."""
    secret = flags.secret_file or os.environ.get(SECRET_VARIABLE)
    if isinstance(secret, str) and not secret.strip():
        raise UsageError(f"${SECRET_VARIABLE} is empty; set it to the secret, or unset it")
    # A new key, which the node would make, could never be the one that the token names.
    has_key = flags.identity and Path(os.path.expanduser(flags.identity)).exists()
    if flags.token_file and not has_key:
        raise UsageError("--token-file needs --identity, with the file of the key that it names")
    return NodeOptions(
        listen=flags.listen,
        announce=flags.announce or (),
        relays=flags.relays or (),
        identity=flags.identity,
        secret=secret,
        admission=TokenAdmission(flags.token_file) if flags.token_file else None,
    )
