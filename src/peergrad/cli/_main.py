"""This module lists the commands, and imports only the one that is named."""

import pkgutil
import sys
from argparse import Action, ArgumentParser
from collections.abc import Sequence

from peergrad.utils import run_command

# Each has a summary, and a function that adds its flags and sets `run`.
COMMANDS = {
    "demo": (
        "train a small language model with several peers on this machine",
        "peergrad.demo:configure",
    ),
    "run": (
        "run a script as a peer, and start it again if it crashes",
        "peergrad.launcher:configure",
    ),
    "serve": (
        "serve modules, which other peers can then call and train",
        "peergrad.cli._serve:configure",
    ),
    "monitor": (
        "watch a run on a web page, and save its checkpoints",
        "peergrad.monitor:configure",
    ),
    "doctor": (
        "check this machine's way into a swarm, and say what to change",
        "peergrad.doctor:configure",
    ),
    "seed": (
        "run a node through which peers join, and which relays for them",
        "peergrad.dht:configure_seed_command",
    ),
    "key": ("make a key file, or show its peer id", "peergrad.cli._keys:configure"),
    "secret": ("make a file with a swarm's secret", "peergrad.cli._secrets:configure"),
    "token": ("issue a token that admits a peer, or show one", "peergrad.cli._tokens:configure"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments

    def configure(parser: ArgumentParser) -> None:
        parser.description = "Train one PyTorch model on computers that come and go."
        parser.add_argument("--version", action=_ShowVersions, nargs=0, help="show the versions")
        commands = parser.add_subparsers(title="commands", required=True)
        for name, (summary, function) in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if name in words[:1]:
                pkgutil.resolve_name(function)(command)

    return run_command("peergrad", configure, words)


class _ShowVersions(Action):
    """Prints the version of each package, and exits."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # Slow to import.

        for suffix in "", "-utils", "-p2p", "-dht", "-averaging", "-optim", "-remote":
            print(f"peergrad{suffix}", version(f"peergrad{suffix}"))
        parser.exit()
