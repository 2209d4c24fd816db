"""Finds files, reads those that people make by hand, and makes files private and lasting."""

import contextlib
import os
import stat
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Literal

from peergrad.utils._errors import UsageError
from peergrad.utils._redaction import redact_path

MAX_BYTES = 2**16


def file_kind(path: Path) -> Literal["file", "folder", "other"] | None:
    """Returns None if nothing is there, and raises `OSError` if the system cannot tell.

    From Python 3.14, `Path.exists` and its like take a denied access or a failing disk for absence.
    """
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "other"


def read_text_file(name: str, path: str | os.PathLike[str]) -> str:
    """Returns the text without the space around it, or raises `UsageError` that calls it `name`.

    The error has no cause, which would hold the file's bytes, or a secret given as its path.
    """
    data = _read(name, path)
    if len(data) > MAX_BYTES:
        raise UsageError(f"the {name} {path} is over {MAX_BYTES:,} bytes; is it the right file?")
    text = None
    with contextlib.suppress(UnicodeDecodeError):
        text = data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    if text is None or "\0" in text:
        raise UsageError(f"the {name} {path} is not UTF-8 text; save it as UTF-8")
    if not text:
        raise UsageError(f"the {name} {path} is empty")
    return text


def create_private_file(path: Path, content: bytes) -> None:
    """Makes the file appear whole, for its owner alone. It raises `FileExistsError` if it is there.

    Windows ignores a file's mode, but the draft inherits the access list of a private folder.
    """
    opener = partial(os.open, mode=0o600)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        with open(draft := Path(private, "draft"), "xb", opener=opener) as file:
            file.write(content)
            file.flush()
            flush_to_disk(file.fileno())
        try:
            os.link(draft, path)
        except OSError:  # FAT and mounted cloud drives have no links. Neither way overwrites.
            with open(path, "xb", opener=opener) as file:
                file.write(content)


def flush_to_disk(descriptor: int) -> None:
    """Makes what was written outlast a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There `fsync` leaves it in the drive's own cache.
        import fcntl

        with contextlib.suppress(OSError):  # Network drives cannot do this.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _read(name: str, path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        reason = error.strerror
    raise UsageError(f"cannot read the {name} {redact_path(path)}: {reason}")
