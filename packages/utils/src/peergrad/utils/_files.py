"""Reading the small text files that people make by hand."""

import codecs
import os
from pathlib import Path

from peergrad.utils._errors import UsageError

MAX_BYTES = 2**16


def read_text_file(name: str, path: str | os.PathLike[str]) -> str:
    """Returns the text without the space around it, or raises `UsageError` that calls it `name`."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(
                f"the {name} {path} is over {MAX_BYTES:,} bytes; is it the right file?"
            )
        # PowerShell's `>` writes UTF-16.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").strip()
    except OSError as error:
        raise UsageError(f"cannot read the {name} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UsageError(f"the {name} {path} is not text; save it as UTF-8")
    if not text:
        raise UsageError(f"the {name} {path} is empty")
    return text
