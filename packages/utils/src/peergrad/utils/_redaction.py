"""Keeps a secret, a key or a token out of messages, when one is given in the wrong place."""

import os
import re

# Anything shorter can be guessed offline, so no node takes it, and a message may quote it.
MIN_SECRET_BYTES = 16

# Random text in base64 may hold slashes too, but it has capitals and no dot.
_PATH = re.compile(
    r"(~|\.\.?|[A-Za-z]:|/Users|/Volumes|/home)[/\\].*"
    r"|[a-z0-9_.-]*([/\\][a-z0-9_.-]+)+"
    r"|[\w ./\\-]*[/\\][\w .-]*\.[a-z]{1,8}"
    r"|.*\.(secret|key|token|txt|pem|env)"
)
_PUBLIC_FORMS = re.compile(
    r"(/(ip[46]|dns\w*|p2p|ipfs)/|tcp://)[^@]*"  # A multiaddr
    r"|(\w+://)?[\w.:%\[\]-]+:\d+(/[^@]*)?"  # A host and a port
    r"|\d{4}-\d\d-\d\d[T ][\d:.+Z-]+"  # A date
    r"|(12D3Koo|bafz)\w*"  # A peer id
    r"|--[a-z][a-z0-9_-]*"  # A flag
)


def looks_like_path(text: str) -> bool:
    """Tells whether it names a file or a folder, or was meant to, perhaps on another machine."""
    folder = os.path.dirname(text).rstrip("/\\")  # noqa: PTH120
    names = [text, folder] if len(folder) > 1 else [text]
    exists = any(os.path.lexists(name) for name in names)
    return exists or _PATH.fullmatch(text) is not None


def redact(value: object) -> str:
    """Returns `str(value)` for a message, or only its length if it might be a secret."""
    text = str(value)
    return text if _PUBLIC_FORMS.fullmatch(text.strip()) else redact_path(text)


def redact_path(value: object) -> str:
    """Where a file's name belongs, what looks like an address is more likely a password."""
    text = str(value)
    bare = text.strip()
    if len(bare.encode(errors="replace")) < MIN_SECRET_BYTES or looks_like_path(bare):
        return text
    return f"<{len(text)} characters, hidden in case they are secret>"
