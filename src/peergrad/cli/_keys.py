"""`peergrad key` makes or reads a key, and prints only its peer id, for use in scripts."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from peergrad.cli._files import file_name, require_absent
from peergrad.p2p import Identity
from peergrad.utils import UsageError, file_kind


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", required=True)
    for name, summary, run in [
        ("new", "make a key file that only you can read, and print its peer id", _new),
        ("show", "print the peer id of a key file", _show),
    ]:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("file", type=file_name, metavar="FILE", help="such as peer.key")
        action.set_defaults(run=run)


def read_key(path: Path) -> Identity:
    """Unlike a node, it makes no key where one is missing."""
    if not file_kind(path):
        raise UsageError(f"there is no key file {path}; `peergrad key new` makes one")
    return Identity.from_file(path)


def _new(flags: Namespace) -> None:
    require_absent(flags.file)
    print(Identity.from_file(flags.file).peer_id)


def _show(flags: Namespace) -> None:
    print(read_key(flags.file).peer_id)
