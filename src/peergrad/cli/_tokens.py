"""`peergrad token` issues a token, or checks and shows one."""

from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime, timedelta

from peergrad.cli._files import file_name, write_private_line
from peergrad.cli._keys import read_key
from peergrad.p2p import Token, TokenAdmission
from peergrad.utils import PeergradError, UsageError, require_number


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", required=True)
    summary = "sign a token that admits one peer until a date"
    _configure_issue(actions.add_parser("issue", help=summary, description=summary))
    summary = "check a token's signature and date, and print whom it admits"
    show = actions.add_parser("show", help=summary, description=summary)
    show.add_argument("token", metavar="FILE", help="a token's file")
    show.set_defaults(run=_show)


def _configure_issue(parser: ArgumentParser) -> None:
    parser.add_argument("peer_id", metavar="PEER_ID", help="as `peergrad key show` prints it")
    parser.add_argument(
        "--organiser", type=file_name, required=True, metavar="FILE", help="the key that signs"
    )
    expiry = parser.add_mutually_exclusive_group(required=True)
    expiry.add_argument("--days", type=float, metavar="N", help="how long it is valid")
    expiry.add_argument(
        "--until",
        metavar="DATE",
        help="when it expires, such as 2040-01-31T18:00; in local time, unless it has a zone",
    )
    parser.add_argument(
        "--output", type=file_name, metavar="FILE", help="a new file for it (default: print it)"
    )
    parser.set_defaults(run=_issue)


def _issue(flags: Namespace) -> None:
    token = Token.issue(read_key(flags.organiser), flags.peer_id, expires=_expiry(flags))
    if flags.until is not None and _has_expired(token):
        raise UsageError(f"--until must be in the future, unlike {flags.until}")
    if flags.output is None:
        print(token)
    else:
        write_private_line(flags.output, str(token))
        print(_describe(token))


def _expiry(flags: Namespace) -> datetime | timedelta:
    if flags.until is None:
        # Past the year 10000, which `Token.issue` refuses, and short of an overflow.
        return timedelta(days=min(require_number("--days", flags.days), 1e7))
    try:
        return datetime.fromisoformat(flags.until.strip())
    except ValueError:
        raise UsageError(
            f"--until takes a date such as 2040-01-31 or 2040-01-31T18:00Z, not {flags.until!r}"
        ) from None


def _show(flags: Namespace) -> None:
    if "peergrad-token-" in flags.token and ":" in flags.token:
        raise UsageError("give the token's file, since every user can read a command's arguments")
    token = TokenAdmission(file_name(flags.token)).token
    print(_describe(token))
    if _has_expired(token):
        raise PeergradError("the token has expired; ask the organiser for a new one")


def _has_expired(token: Token) -> bool:
    return token.expires_at <= datetime.now(UTC)


def _describe(token: Token) -> str:
    return (
        f"Peer:      {token.peer_id}\n"
        f"Organiser: {token.organiser}\n"
        f"Expires:   {token.expires_at:%Y-%m-%d %H:%M:%S} UTC"
    )
