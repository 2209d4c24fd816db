"""Offers a node's options as flags, so that every command spells them the same way."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from peergrad.p2p._admission._token_admission import TokenAdmission
from peergrad.p2p._node._options import NodeOptions
from peergrad.utils import UsageError

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

SECRET_VARIABLE = "PEERGRAD_SECRET"


class _UnprintableSecret(str):
    """`NodeOptions` is a plain dict, whose `repr` shows its values."""

    def __repr__(self) -> str:
        return f"<the secret from ${SECRET_VARIABLE}>"


def add_node_flags(parser: "ArgumentParser") -> None:
    """Adds the flags for a node's addresses, its key, and whom it admits."""
    parser.allow_abbrev = False  # Or `--secret WORD` would print the word, as a file's name.
    for flag, text in {
        "--listen": "where to accept connections, such as 0.0.0.0:4001",
        "--announce": "what peers must dial instead, such as a forwarded port",
        "--relays": "relays outside the swarm to hold a place at",
    }.items():
        parser.add_argument(flag, nargs="+", action="extend", metavar="ADDRESS", help=text)
    parser.add_argument(
        "--port-mapping", action="store_true", help="have the home router forward a port, by UPnP"
    )
    for flag, text in {
        "--identity": "a key file, made if missing, which keeps the peer id over restarts",
        "--secret-file": f"a file with the swarm's secret (default: ${SECRET_VARIABLE}, if set)",
        "--token-file": "this node's token; admit only peers with one from the same organiser",
    }.items():
        parser.add_argument(flag, type=Path, metavar="FILE", help=text)
    parser.add_argument(
        "--open", action="store_true", help="admit anyone: a public swarm, with no secret or token"
    )


def node_options_from(flags: "Namespace") -> NodeOptions:
    """Turns what `add_node_flags` added into keywords for `Node` or `DHT`."""
    secret = flags.secret_file or os.environ.get(SECRET_VARIABLE)
    if isinstance(secret, str) and not secret.strip():
        raise UsageError(f"${SECRET_VARIABLE} is empty; set it to the secret, or unset it")
    if flags.open and (secret or flags.token_file):
        source = "--secret-file" if flags.secret_file else f"${SECRET_VARIABLE}"
        raise UsageError(
            f"--open admits anyone, so it cannot go with {source if secret else '--token-file'}; "
            "leave one of them out"
        )
    # A new key, which the node would make, could never be the one that the token names.
    has_key = flags.identity and os.path.lexists(os.path.expanduser(flags.identity))
    if flags.token_file and not has_key:
        raise UsageError("--token-file needs --identity, with the file of the key that it names")
    rule = TokenAdmission(flags.token_file) if flags.token_file else None
    return NodeOptions(
        listen=flags.listen,
        announce=flags.announce or (),
        port_mapping=flags.port_mapping,
        relays=flags.relays or (),
        identity=flags.identity,
        secret=_UnprintableSecret(secret) if isinstance(secret, str) else secret,
        admission="open" if flags.open else rule,
    )
