"""`peergrad serve` builds modules from their import paths, and serves them until it is stopped."""

import ast
import contextlib
import logging
import os
import pkgutil
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peergrad.dht import DHT
from peergrad.p2p import Address, add_node_flags, node_options_from
from peergrad.utils import UsageError

if TYPE_CHECKING:
    import torch


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "A path names a module, or a class or function that returns one, and may end in literal "
        "arguments: 'block=torch.nn:Linear(8, 8)'. With no NAME=, it must give a dict of modules."
    )
    parser.add_argument(
        "modules", nargs="+", metavar="NAME=PATH", help="what to serve, as in block=models:make"
    )
    add_node_flags(parser)
    parser.add_argument(
        "--initial-peers",
        nargs="+",
        action="extend",
        metavar="ADDRESS",
        help="peers of an existing swarm to join, or files that list them",
    )
    parser.add_argument("--device", help="where to run the modules (default: where they are built)")
    parser.add_argument("--eval", action="store_true", help="put the modules in eval mode")
    parser.add_argument(
        "--batch-dim", type=int, metavar="N", help="join waiting requests along this dimension"
    )
    parser.add_argument(
        "--optimizer",
        metavar="PATH",
        help="train the modules, as with 'torch.optim:AdamW(lr=1e-3)' (default: they are frozen)",
    )
    parser.add_argument(
        "--max-grad-norm", type=float, metavar="NORM", help="clip the gradient of each step"
    )
    parser.add_argument(
        "--checkpoint-dir", type=Path, metavar="FOLDER", help="resume from here, and save here"
    )
    parser.add_argument(
        "--max-kept-bytes",
        type=int,
        default=2**30,
        metavar="N",
        help="the most to keep of forward passes for their backward passes (default: 1 GiB)",
    )
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    seeds, options = Address.parse_all(flags.initial_peers or ()), node_options_from(flags)
    if flags.initial_peers and not seeds:
        raise UsageError("--initial-peers names no address; to start a new swarm, leave it out")
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    # Only the addresses go to standard output, so that `> FILE` makes an address file.
    with contextlib.redirect_stdout(sys.stderr):
        modules = _build_modules(flags)
        optimizer = flags.optimizer and _build(flags.optimizer, _parameters_of(modules))

    from peergrad.remote import ModuleServer  # It imports torch, which `--help` must not wait for.

    with (
        DHT(seeds, **options) as dht,
        ModuleServer(
            dht,
            modules,
            optimizer=optimizer,
            batch_dim=flags.batch_dim,
            max_grad_norm=flags.max_grad_norm,
            max_kept_bytes=flags.max_kept_bytes,
            checkpoint_dir=flags.checkpoint_dir,
        ) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        names = ", ".join(map(repr, list(modules)[:3])) + ", ..." * (len(modules) > 3)
        state = f"training from step {server.steps:,}" if optimizer else "frozen"
        print(f"Serving {names} ({state}). Peers can join through:", file=sys.stderr)
        print(*dht.addresses, sep="\n", flush=True)
        server.wait_closed()


def _build_modules(flags: Namespace) -> dict[str, "torch.nn.Module"]:
    import torch

    modules: dict[str, torch.nn.Module] = {}
    for word in flags.modules:
        name, equals, path = word.partition("=")
        if equals and "(" not in name:
            built = {name: _build(path)}
        elif not isinstance(built := _build(word), dict | torch.nn.ModuleDict):
            raise UsageError(f"{_describe(word)} needs a name: put one and = in front of it")
        for name, module in built.items():
            if not isinstance(module, torch.nn.Module):
                raise UsageError(f"{name!r} is a {type(module).__name__}, and not an nn.Module")
            if name in modules:
                raise UsageError(f"two modules have the name {name!r}")
            modules[name] = module.eval() if flags.eval else module
    for module in modules.values() if flags.device else ():
        try:
            module.to(flags.device)
        except (AssertionError, RuntimeError) as error:
            raise UsageError(f"cannot use --device {flags.device}: {error}") from None
    return modules


def _parameters_of(modules: dict[str, "torch.nn.Module"]) -> list["torch.nn.Parameter"]:
    weights = (each for _, module in sorted(modules.items()) for each in module.parameters())
    return list(dict.fromkeys(weights))


def _build(text: str, *first: object) -> Any:
    """Imports `package.module:name`, and calls it unless it is a module or a dict already."""
    import torch

    path, bracket, rest = text.partition("(")
    arguments, keywords = _parse_arguments(text, bracket + rest or "()")
    try:
        target = pkgutil.resolve_name(path.strip())
        if isinstance(target, torch.nn.Module | dict) and not bracket:
            return target
        return target(*first, *arguments, **keywords)
    except Exception as error:
        hint = "; name a file without its .py" if ".py" in path else ""
        cause = f"{type(error).__name__}: {error}{hint}"
        raise UsageError(f"cannot build {_describe(text)}: {cause}") from None


def _parse_arguments(text: str, brackets: str) -> tuple[list[Any], dict[str, Any]]:
    with contextlib.suppress(SyntaxError, ValueError, TypeError):
        match ast.parse(f"call{brackets}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=arguments, keywords=keywords):
                return (
                    list(map(ast.literal_eval, arguments)),
                    {str(each.arg): ast.literal_eval(each.value) for each in keywords},
                )
    raise UsageError(f"the arguments of {_describe(text)} must be literals, as in (8, bias=False)")


def _describe(text: str) -> str:
    """A message that quoted the whole argument would have it hidden as a possible secret."""
    return " from ".join(reversed(text.partition("(")[0].split(":", 1)))
