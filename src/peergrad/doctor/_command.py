"""This module reads the doctor's arguments, and turns its findings into an exit status."""

import argparse
import asyncio
import logging

from peergrad.doctor._checks import examine
from peergrad.doctor._report import describe
from peergrad.p2p import Address, AsyncNode, add_node_flags, node_options_from
from peergrad.utils import PeergradError, UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    # argparse would put the addresses last, where --listen takes them for its own.
    parser.usage = "%(prog)s [-h] ADDRESS [ADDRESS ...] [options]"
    parser.add_argument(
        "seeds",
        nargs="+",
        metavar="ADDRESS",
        help="the swarm's initial peers, or files that list them",
    )
    add_node_flags(parser)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    if not (seeds := Address.parse_all(flags.seeds)):
        raise UsageError("give the address of a seed, such as 192.0.2.1:4001")
    options = node_options_from(flags)
    AsyncNode(seeds, **options)  # Never started: it checks the options before any socket opens.
    print("Checking, which may take half a minute.\n", flush=True)
    logging.disable(logging.WARNING)  # The report says what warnings would.
    try:
        findings = asyncio.run(examine(seeds, options))
    finally:
        logging.disable(logging.NOTSET)
    print(describe(findings, options), flush=True)
    if findings.joined is None:
        raise PeergradError("this machine cannot join the swarm")
    if not findings.joined.is_reachable:
        raise PeergradError("this machine can join the swarm, but no peer is known to reach it")
