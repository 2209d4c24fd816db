"""The commands make their files here, and never replace one that exists."""

import os
from pathlib import Path

from peergrad.utils import UsageError, create_private_file


def require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} exists already, and was left as it is; name a new file")


def write_private_line(path: Path, line: str) -> None:
    require_absent(path)
    try:
        create_private_file(path, f"{line}\n".encode("ascii"))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def file_name(text: str) -> Path:
    """Expands `~`, which some shells leave as it is."""
    return Path(os.path.expanduser(text))
