"""Keeps a stream's bytes in order while some of them travel on the bulk channel."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from peergrad.p2p._muxer._frames import FIN, RST, FrameType, Header
from peergrad.p2p._muxer._yamux_stream import YamuxStream


@dataclass
class _Gap:
    """Stands for a chunk, and holds the bytes that came after its announcement."""

    chunk: bytes | None
    following: bytearray


class ReorderQueue:
    """Holds back all that follows a chunk which has yet to come. The stream's window bounds it."""

    def __init__(self, stream: YamuxStream, on_empty: Callable[[], object]) -> None:
        self._stream = stream
        self._on_empty = on_empty
        self._gaps: deque[_Gap] = deque()
        self._ends: list[int] = []

    def add_gap(self) -> Callable[[bytes], None]:
        """Returns what takes the chunk."""
        self._gaps.append(gap := _Gap(None, bytearray()))

        def fill(chunk: bytes) -> None:
            gap.chunk = chunk
            self._deliver()

        return fill

    def add_data(self, data: memoryview) -> None:
        self._gaps[-1].following += data

    def hold_end(self, header: Header) -> Header:
        """Keeps a frame's FIN or RST for later, and returns the rest of it."""
        for flag in RST, FIN:
            if header.flags & flag and flag not in self._ends and RST not in self._ends:
                self._ends.append(flag)
        return header._replace(flags=0)

    def clear(self) -> None:
        self._gaps.clear()
        self._ends.clear()

    def _deliver(self) -> None:
        while self._gaps and (chunk := self._gaps[0].chunk) is not None:
            following = self._gaps.popleft().following
            self._stream.receive_data(memoryview(chunk))
            if following:
                self._stream.receive_data(memoryview(following))
        if not self._gaps:
            self._on_empty()
            for flag in self._ends:
                self._stream.receive_frame_end(Header(FrameType.WINDOW_UPDATE, flag, 0, 0))
