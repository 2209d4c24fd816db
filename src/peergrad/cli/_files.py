"""The commands make their files here, and never replace one that exists."""

import os
from functools import partial
from pathlib import Path

from peergrad.utils import UsageError


def require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} exists already, and was left as it is; name a new file")


def write_private_line(path: Path, line: str) -> None:
    require_absent(path)
    try:
        with open(path, "x", encoding="ascii", opener=partial(os.open, mode=0o600)) as file:
            print(line, file=file)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def file_name(text: str) -> Path:
    """Expands `~`, which some shells leave as it is."""
    return Path(os.path.expanduser(text))
