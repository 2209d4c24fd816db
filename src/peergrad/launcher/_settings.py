"""Turns the node's flags into the script's environment, and checks them before it starts.

A variable that the launcher was given itself stands in for a flag that is left out.
"""

import argparse
import os
from pathlib import Path

from peergrad.p2p import Address, AsyncNode, node_options_from
from peergrad.utils import UsageError, file_kind

_LISTS = "initial_peers", "listen", "announce", "relays"
_FILES = "identity", "secret_file", "token_file"
_SWITCHES = "open", "port_mapping"
_ALL = *_LISTS, *_FILES, *_SWITCHES


def variable_of(name: str) -> str:
    return f"PEERGRAD_{name.upper()}"


def environment_for(flags: argparse.Namespace) -> dict[str, str]:
    """Raises `UsageError` for what would make the script fail at each start."""
    settings = _with_variables(flags)
    _check(settings)
    environment = dict(os.environ)
    # Paths become absolute, since the script may change its folder.
    for name in _LISTS:
        if entries := getattr(settings, name):
            environment[variable_of(name)] = "\n".join(map(_absolute_if_file, entries))
    for name in _FILES:
        if path := getattr(settings, name):
            environment[variable_of(name)] = _absolute(path)
    return environment | {variable_of(name): "1" for name in _SWITCHES if getattr(settings, name)}


def bare_environment() -> dict[str, str]:
    """Returns our own environment, less all that `DHT.from_env()` reads."""
    ours = set(map(variable_of, [*_ALL, "secret", "peer_cache"]))
    return {name: value for name, value in os.environ.items() if name not in ours}


def refuse_settings(flags: argparse.Namespace, reason: str) -> None:
    for name in *_ALL, "state_dir":
        if getattr(flags, name):
            raise UsageError(f"{reason}, so it cannot go with --{name.replace('_', '-')}")


def _with_variables(flags: argparse.Namespace) -> argparse.Namespace:
    settings = argparse.Namespace(**vars(flags), peer_cache=None)
    for name in *_ALL, "peer_cache":
        if getattr(settings, name) or (value := os.environ.get(variable_of(name))) is None:
            continue
        if not value.strip():
            raise UsageError(f"${variable_of(name)} is empty; give it a value, or unset it")
        if name in _SWITCHES:
            if value not in ("0", "1"):
                raise UsageError(f"${variable_of(name)} must be 1 or 0")
            setattr(settings, name, value == "1")
        else:
            setattr(settings, name, value.strip().splitlines() if name in _LISTS else Path(value))
    return settings


def _check(settings: argparse.Namespace) -> None:
    lists = (entry for name in _LISTS for entry in getattr(settings, name) or ())
    for path in filter(None, [*(getattr(settings, name) for name in _FILES), *lists]):
        if os.path.exists(given := _absolute(path)) and file_kind(Path(given)) != "file":  # noqa: PTH110
            raise UsageError(f"{path} must be a plain file, since each restart reads it again")
    seeds = Address.parse_all(settings.initial_peers or ())
    if settings.initial_peers and not seeds:
        raise UsageError("--initial-peers names no address; to start a new swarm, leave it out")
    AsyncNode(seeds, **node_options_from(settings))  # It is never started, and opens no socket.


def _absolute(path: str | Path) -> str:
    return str(Path(os.path.expanduser(path)).absolute())


def _absolute_if_file(entry: str) -> str:
    # Unlike `Path.is_file`, this takes text that is too long to be a file's name.
    return _absolute(entry) if os.path.isfile(_absolute(entry)) else entry  # noqa: PTH113
