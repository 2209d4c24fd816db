"""The `peergrad` command. It imports no torch, so that it answers at once."""

import argparse
import sys
from collections.abc import Sequence

from peergrad import demo, doctor
from peergrad.utils import PeergradError, UsageError

__all__ = ["main"]

_EXIT_FAILED, _EXIT_MISUSED, _EXIT_INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="peergrad", description="Train one PyTorch model on computers that come and go."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    summary = "train a small language model with several peers on this machine"
    demo.configure(commands.add_parser("demo", help=summary, description=summary))
    summary = "check this machine's way into a swarm, and say what to change"
    doctor.configure(commands.add_parser("doctor", help=summary, description=summary))
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except PeergradError as error:
        print(f"peergrad {options.command}: {error}", file=sys.stderr)
        return _EXIT_MISUSED if isinstance(error, UsageError) else _EXIT_FAILED
    except KeyboardInterrupt:
        print(f"peergrad {options.command}: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return 0
