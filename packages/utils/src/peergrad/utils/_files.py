"""Reads the small text files that people make by hand."""

import contextlib
import os
from pathlib import Path

from peergrad.utils._errors import UsageError
from peergrad.utils._redaction import redact_path

MAX_BYTES = 2**16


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


def _read(name: str, path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        reason = error.strerror
    raise UsageError(f"cannot read the {name} {redact_path(path)}: {reason}")
