"""`peergrad secret` writes a new secret to a file."""

import secrets
from argparse import ArgumentParser, Namespace

from peergrad.cli._files import file_name, write_private_line

SECRET_BYTES = 32


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", required=True)
    summary = "write a random secret to a file that only you can read"
    new = actions.add_parser("new", help=summary, description=summary)
    new.add_argument("file", type=file_name, metavar="FILE", help="such as swarm.secret")
    new.set_defaults(run=_new)


def _new(flags: Namespace) -> None:
    write_private_line(flags.file, secrets.token_urlsafe(SECRET_BYTES))
    print(f"Wrote {flags.file}. Give every peer a copy, and pass it as --secret-file.")
