"""A peer keeps its key, and the peers that it knows, in a folder that outlasts its launcher.

By default that is in the user's home and not beside the script, where a copy of the project would
take the key along. Launchers that run the same script at once each lock a folder of their own.
"""

import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_state_path

from peergrad.launcher._settings import variable_of
from peergrad.utils import UsageError

MAX_PEERS_OF_A_SCRIPT = 256


class PeerState:
    """Names the files in one peer's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def added_to(self, environment: dict[str, str]) -> dict[str, str]:
        defaults = {
            variable_of("identity"): str(self._folder / "peer.key"),
            variable_of("peer_cache"): str(self._folder / "peers.txt"),
        }
        return defaults | environment


@contextmanager
def claim_state(given: Path | None, script: str) -> Iterator[PeerState]:
    for folder in [Path(os.path.expanduser(given)).absolute()] if given else _folders_of(script):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            held = FileLock(folder / "lock", timeout=0).acquire()
        except Timeout:
            continue
        except OSError as error:
            raise UsageError(
                f"cannot keep this peer's state in {folder}: {error.strerror}; "
                "name another folder with --state-dir"
            ) from None
        with held:
            yield PeerState(folder)
            return
    raise UsageError(f"another launcher is using {folder}; give each its own --state-dir")


def _folders_of(script: str) -> Iterator[Path]:
    """The host's name counts, since the machines of a cluster often share a home folder."""
    name = f"{Path(script).stem}-{_digest(socket.gethostname(), os.fspath(Path.cwd()), script)}"
    root = user_state_path("peergrad", appauthor=False)
    return (root / f"{name}-{index}" for index in range(MAX_PEERS_OF_A_SCRIPT))


def _digest(*texts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(texts))).hexdigest()[:12]
