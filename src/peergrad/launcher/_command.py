"""This module reads the launcher's flags, and runs the script with them."""

import argparse
import logging
import os
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from peergrad.launcher._output import script_output
from peergrad.launcher._settings import environment_for, refuse_settings
from peergrad.launcher._state import claim_state
from peergrad.launcher._supervisor import Script, supervise
from peergrad.launcher._trial import local_swarm
from peergrad.p2p import add_node_flags
from peergrad.utils import UsageError, redact, require_int

MAX_RESTARTS = 10
MAX_LOCAL_PROCESSES = 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [flags] -- SCRIPT [ARGUMENT ...]"
    parser.epilog = (
        "The script joins with DHT.from_env(). SIGTERM and Ctrl-C are passed on to it, and its "
        "exit status is the command's."
    )
    parser.add_argument(
        "--initial-peers",
        nargs="+",
        action="extend",
        metavar="ADDRESS",
        help="peers of the swarm, or files that list them",
    )
    add_node_flags(parser)
    parser.add_argument(
        "--max-restarts",
        type=int,
        metavar="N",
        help=f"after crashes in a row (default: {MAX_RESTARTS}, or 0 with --peers)",
    )
    parser.add_argument(
        "--state-dir",
        type=Path,
        metavar="FOLDER",
        help="where to keep this peer's key and the peers it knows (default: in your home folder)",
    )
    parser.add_argument(
        "--peers", type=int, metavar="N", help="try the script with N local peers and a monitor"
    )
    parser.add_argument(
        "--nproc-per-node", type=int, metavar="N", help="make a peer of N ranks, through torchrun"
    )
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a Python file, or -m and a module, and then its own arguments",
    )
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    words = flags.words[1:] if flags.words[:1] == ["--"] else flags.words
    name = _name_of_script(words)
    command = _command_for(words, flags.nproc_per_node)
    default = MAX_RESTARTS if flags.peers is None else 0
    restarts = default if flags.max_restarts is None else flags.max_restarts
    require_int("--max-restarts", restarts, minimum=0)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("peergrad.launcher").setLevel(logging.INFO)
    with ExitStack() as stack:
        if flags.peers is None:
            environment = environment_for(flags)
            state = stack.enter_context(claim_state(flags.state_dir, name))
            environments = {"the script": state.added_to(environment)}
        else:
            count = require_int("--peers", flags.peers, minimum=1, maximum=MAX_LOCAL_PROCESSES)
            refuse_settings(flags, "--peers makes a swarm of its own")
            swarm = stack.enter_context(local_swarm(count, ranks=flags.nproc_per_node or 1))
            environments = {f"peer {index}": each for index, each in enumerate(swarm)}
        scripts = []
        for label, environment in environments.items():
            stdout = stack.enter_context(script_output(is_shared=len(environments) > 1))
            scripts.append(Script(label, command, environment, restarts, stdout))
        status = supervise(scripts)
    if status:
        raise SystemExit(status)


def _name_of_script(words: list[str]) -> str:
    match words:
        case ["-m", module, *_]:
            _require_module(module)
            return module
        case [] | ["-m"]:
            raise UsageError("name a script after --, as in `peergrad run -- train.py`")
        case [script, *_] if os.path.isfile(script):  # noqa: PTH113
            return os.path.realpath(script)
    raise UsageError(
        f"there is no script {redact(words[0])}; after --, name the Python file or -m and a module"
    )


def _require_module(name: str) -> None:
    """It looks only for the outermost package, since finding more would run that one's code."""
    top = name.partition(".")[0]
    if not top or not (PathFinder.find_spec(top, [""]) or find_spec(top)):
        raise UsageError(f"there is no module {redact(name)}")


def _command_for(words: list[str], ranks: int | None) -> list[str]:
    if ranks is None:
        return [sys.executable, *words]
    require_int("--nproc-per-node", ranks, minimum=1, maximum=MAX_LOCAL_PROCESSES)
    torchrun = [sys.executable, "-m", "peergrad.launcher._torchrun"]
    # Without `--`, torchrun would take some of the script's flags for abbreviations of its own.
    script = ["-m", "--", *words[1:]] if words[0] == "-m" else ["--", *words]
    return [*torchrun, "--standalone", f"--nproc-per-node={ranks}", *script]
