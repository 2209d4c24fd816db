"""Most of a frame repeats the last few on its subject, so a link sends only what has changed.

Each frame's data is deflated with that history as the dictionary. Links that have carried the same
frames have the same history, so a value that goes to all is compressed once.
"""

import zlib
from collections.abc import Callable
from functools import lru_cache

from peergrad.averaging._membership._wire_pb2 import Frame
from peergrad.utils import ProtocolError

# Smaller data gains nothing, and larger would hold up the loop.
MIN_DEFLATED_BYTES = 40
MAX_DEFLATED_BYTES = 2**17
# A history has room for a few small frames, or for as much of a large one as deflate can refer to.
MIN_HISTORY_BYTES = 2**9
MAX_HISTORY_BYTES = 2**15
MAX_SUBJECTS = 64
_RAW = -zlib.MAX_WBITS

Deflate = Callable[[bytes, bytes], tuple[bytes, bytes]]


def new_deflate() -> Deflate:
    """Returns what the links of one membership share, which remembers its last few results."""
    return lru_cache(8)(_deflate)


class FrameCompressor:
    """Holds the histories of one link, in both directions."""

    def __init__(self, deflate: Deflate) -> None:
        self._deflate = deflate
        self._sent: dict[tuple[str, str], bytes] = {}
        self._received: dict[tuple[str, str], bytes] = {}

    def encode(self, data: bytes, *, attribute: str = "", channel: str = "") -> bytes:
        """Returns a frame, which must be the next one on the link."""
        frame = Frame(attribute=attribute) if attribute else Frame(channel=channel)
        if MIN_DEFLATED_BYTES <= len(data) <= MAX_DEFLATED_BYTES:
            subject = attribute, channel
            frame.deflated, self._sent[subject] = self._deflate(self._sent.get(subject, b""), data)
        else:
            frame.data = data
        return frame.SerializeToString()

    def decode(self, encoded: bytes) -> Frame:
        """Returns the link's next frame with its `data`, or raises `ProtocolError`."""
        frame = Frame.FromString(encoded)
        if frame.HasField("deflated"):
            subject = frame.attribute, frame.channel
            history = self._received.get(subject, b"")
            frame.data = data = _inflate(history, frame.deflated)
            self._received[subject] = _extended(history, data)
            if len(self._received) > MAX_SUBJECTS:
                raise ProtocolError(f"it uses more than {MAX_SUBJECTS} attributes and channels")
        return frame


def _deflate(history: bytes, data: bytes) -> tuple[bytes, bytes]:
    """Returns the deflated data, and the history after it."""
    deflater = zlib.compressobj(wbits=_RAW, zdict=history)
    return deflater.compress(data) + deflater.flush(), _extended(history, data)


def _inflate(history: bytes, deflated: bytes) -> bytes:
    inflater = zlib.decompressobj(_RAW, zdict=history)
    try:
        data = inflater.decompress(deflated, MAX_DEFLATED_BYTES + 1)
    except zlib.error:
        raise ProtocolError("a frame is malformed") from None
    if not inflater.eof or len(data) > MAX_DEFLATED_BYTES:
        raise ProtocolError("a frame is cut short, or inflates to too much")
    return data


def _extended(history: bytes, data: bytes) -> bytes:
    return (history + data)[-min(max(len(data), MIN_HISTORY_BYTES), MAX_HISTORY_BYTES) :]
