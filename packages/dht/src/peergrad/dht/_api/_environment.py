"""Reads a peer's settings from the environment, where `peergrad run` puts them.

Each variable is named after the command's flag: `--secret-file` gives `PEERGRAD_SECRET_FILE`.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from peergrad.p2p import NodeOptions, TokenAdmission
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.dht")


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Holds what the variables say. An option that none of them gives is left out."""

    initial_peers: list[str]
    options: NodeOptions
    peer_cache: Path | None

    @classmethod
    def read(cls) -> Self:
        options = NodeOptions()
        for name in "listen", "announce", "relays":
            if addresses := _lines_of(name):
                options[name] = addresses
        if identity := _path_of("identity"):
            _require_first_rank()
            options["identity"] = identity
        if secret := _path_of("secret_file") or _value_of("secret"):
            options["secret"] = secret
        if _is_set("port_mapping"):
            options["port_mapping"] = True
        token = _path_of("token_file")
        if _is_set("open"):
            if token or secret:
                raise UsageError("$PEERGRAD_OPEN admits anyone, so it goes with no secret or token")
            options["admission"] = "open"
        elif token:
            options["admission"] = TokenAdmission(token)
        return cls(
            initial_peers=_lines_of("initial_peers"),
            options=options,
            peer_cache=_path_of("peer_cache"),
        )


def warn_if_swarm_is_named() -> None:
    """A launched script that calls `DHT()` by mistake would train alone."""
    if os.environ.get("PEERGRAD_INITIAL_PEERS"):
        logger.warning(
            "this DHT begins a new swarm, though `peergrad run` or $PEERGRAD_INITIAL_PEERS names "
            "one; to join that, call DHT.from_env() with no initial_peers"
        )


def _value_of(name: str) -> str | None:
    """An empty one is more likely a shell's slip than a wish to train alone, or with no secret."""
    variable = f"PEERGRAD_{name.upper()}"
    if (value := os.environ.get(variable)) is not None and not value.strip():
        raise UsageError(f"${variable} is empty; give it a value, or unset it")
    return value


def _is_set(name: str) -> bool:
    if (value := _value_of(name)) not in (None, "0", "1"):
        raise UsageError(f"$PEERGRAD_{name.upper()} must be 1 or 0")
    return value == "1"


def _lines_of(name: str) -> list[str]:
    return list(filter(None, map(str.strip, (_value_of(name) or "").splitlines())))


def _path_of(name: str) -> Path | None:
    return Path(os.path.expanduser(value)) if (value := _value_of(name)) else None


def _require_first_rank() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and (rank := os.environ.get("RANK", "0")) != "0":
        raise UsageError(
            f"this is rank {rank} of one peer, and only rank 0 talks to the swarm; call "
            "DHT.from_env() there, and pass None with a process_group on the other ranks"
        )
