"""This module reads the text that the demo and the benchmarks train on."""

import contextlib
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from peergrad.utils import UsageError

# A tenth is held out, and must fill a few contexts.
MIN_BYTES = 2000
# Every peer holds a copy, and a run of the default length reads about 1 MB.
MAX_BYTES = 256 * 2**20


def read_text(paths: Sequence[Path]) -> bytes:
    """Joins the files, or by default the top-level modules of the standard library."""
    text = bytearray()
    for path in paths or _standard_library():
        content = _read(path, MAX_BYTES - len(text))
        if paths and not content.strip():
            raise UsageError(f"{path} is empty")
        text += content
    if len(text) < MIN_BYTES:
        raise UsageError(
            f"the text of {name_of_text(paths)} is too short, at {len(text):,} bytes; "
            f"give --data at least {MIN_BYTES:,}"
        )
    return bytes(text)


def name_of_text(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths)) or "Python's standard library"


def _standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def _read(path: Path, max_bytes: int) -> bytes:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise UsageError(f"with {path}, the text is over the demo's limit of {MAX_BYTES:,} bytes")
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := content.decode("utf-8-sig")):
            return text.replace("\r\n", "\n").encode()
    raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8")
