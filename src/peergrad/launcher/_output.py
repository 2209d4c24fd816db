"""Has a script's lines appear at once, and keeps local peers from writing into each other's.

Python does both by itself on a terminal. Anywhere else it holds lines back, so a service's log
would get them late, and lose the last ones in a crash. Unbuffered, it writes the text of a `print`
and its newline apart, and peers that have just taken a step together print at the same moment.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STDOUT = 1
MAX_LINE_BYTES = 2**16

_writing = threading.Lock()


def output_environment() -> dict[str, str]:
    return {} if os.isatty(STDOUT) else {"PYTHONUNBUFFERED": "1"}


@contextmanager
def script_output(*, is_shared: bool) -> Iterator[int | None]:
    """Yields the `stdout` for a script's processes. The block's end waits for their last line."""
    if not is_shared or os.isatty(STDOUT):
        yield None
        return
    source, sink = os.pipe()
    copier = threading.Thread(target=_copy_lines, args=[source], daemon=True)
    copier.start()
    try:
        yield sink
    finally:
        os.close(sink)
        copier.join()


def _copy_lines(source: int) -> None:
    """If our reader has gone, the script's pipe breaks too, as it would without us."""
    with (
        suppress(BrokenPipeError),
        os.fdopen(source, "rb") as lines,
        os.fdopen(STDOUT, "wb", closefd=False) as output,
    ):
        while line := lines.readline(MAX_LINE_BYTES):
            with _writing:
                output.write(line)
                output.flush()
