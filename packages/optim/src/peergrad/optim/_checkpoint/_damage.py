"""Finds damage in the files of a checkpoint, and tells it from other reasons not to read one."""

import contextlib
import errno
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from peergrad.utils import ProtocolError, UsageError

CHECKSUMS_FILE = "checksums.txt"


class DamagedCheckpointError(UsageError):
    """A file of a checkpoint's folder is missing, or is not as it was written."""


def damaged(folder: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {folder} is damaged: {cause}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong with it. Being denied access is no damage."""
    try:
        path.open("rb").close()  # safetensors takes any file that it cannot open to be missing.
        yield
    except UsageError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise damaged(path.parent, f"it lacks {path.name}") from None
    except OSError as error:
        if error.errno == errno.EIO:
            raise damaged(path.parent, f"the disk cannot read {path.name}") from None
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except KeyError as error:
        raise damaged(path.parent, f"{path.name} lacks {error}") from None
    except (SafetensorError, ProtocolError, TypeError, ValueError) as error:
        raise damaged(path.parent, f"{path.name} is malformed ({error})") from None


def write_checksums(folder: Path, names: Iterable[str]) -> None:
    (folder / CHECKSUMS_FILE).write_bytes(b"".join(_line_for(folder / name) for name in names))


def require_checksum(path: Path) -> None:
    with reading(checksums := path.with_name(CHECKSUMS_FILE)):
        lines = checksums.read_bytes().splitlines(keepends=True)
    with reading(path):
        if _line_for(path) not in lines:
            raise damaged(path.parent, f"{path.name} does not match {CHECKSUMS_FILE}")


def _line_for(path: Path) -> bytes:
    """It is the line that `xxhsum -H128` prints."""
    algorithm: Any = xxhash.xxh3_128  # It has all of hashlib's interface that is needed.
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, algorithm).hexdigest()}  {path.name}\n".encode()
