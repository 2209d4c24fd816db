"""These messages travel on a stream between a downloader and one donor.

    downloader                      donor
    a `StateQuery`         ->
                           <-       a manifest, a refusal, or a reason to ask again later
    indices of chunks      ->
                           <-       those chunks, raw and in that order
    the end of the stream  ->       lets the state go

A small state follows its manifest at once, as if all its chunks had been requested.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._errors import DeclinedError
from peergrad.averaging._tensors._packed_state import MAX_OUTLINE_BYTES
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.utils import PeerError, ProtocolError, deserialize, serialize

MAX_QUERY_BYTES = 2**16
# It fits the largest outline, and as much again for hashes, which is enough for terabytes.
MAX_ANSWER_BYTES = 2 * MAX_OUTLINE_BYTES
MAX_REASON_CHARACTERS = 200
# It fits in a new stream's window, so it takes no second round trip.
SMALL_STATE_BYTES = 192 * 2**10
MAX_OWED_CHUNKS = 1024

INDEX = struct.Struct(">I")
# In place of an index, it says that the downloader still wants the state, though it may pause.
KEEPALIVE = 2**32 - 1


def protocol_id(name: str) -> str:
    return f"/peergrad/state/2/{quote(name, safe='')}"


@dataclass(frozen=True)
class StateQuery:
    """Asks a donor for a manifest."""

    download_id: int
    """A new stream with the same id resumes the old one."""
    request: Any
    eager: bool
    """If it holds, a small state should follow its manifest."""

    def encode(self) -> bytes:
        return serialize((self.download_id, self.request, self.eager), max_bytes=MAX_QUERY_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        match deserialize(data):
            case int(download_id), request, bool(eager):
                return cls(download_id, request, eager)
        raise ProtocolError("it asked for a state in a malformed way")

    def implied_chunks(self, manifest: Manifest) -> range:
        """Returns the chunks that the donor sends with no further request."""
        is_small = manifest.size <= SMALL_STATE_BYTES and len(manifest.chunks) <= MAX_OWED_CHUNKS
        return range(len(manifest.chunks) if self.eager and is_small else 0)


def encode_manifest(manifest: Manifest) -> bytes:
    fields: tuple[object, ...] = manifest.version, manifest.outline, manifest.hashes
    if manifest.encodings:
        fields += ({position: each.signature for position, each in manifest.encodings.items()},)
    return serialize(fields, max_bytes=MAX_ANSWER_BYTES)


def encode_refusal(reason: str) -> bytes:
    return serialize(reason)


def encode_decline(reason: str) -> bytes:
    return serialize({"declined": "".join(filter(str.isprintable, reason))})


def decode_answer(data: bytes, *, max_bytes: int, codec: CodecChoice) -> Manifest:
    """A refusal raises `PeerError`, and a state that we cannot take raises `ProtocolError`."""
    match deserialize(data, max_bytes=MAX_ANSWER_BYTES):
        case int(version), bytes(outline), bytes(hashes), *rest if not isinstance(version, bool):
            signatures = _parse_signatures(rest)
            return Manifest.checked(
                version, outline, hashes, signatures, max_bytes=max_bytes, codec=codec
            )
        case str(reason) if reason.isprintable():
            raise PeerError(reason[:MAX_REASON_CHARACTERS])
        case {"declined": str(reason)} if reason.isprintable():
            raise DeclinedError(reason[:MAX_REASON_CHARACTERS])
    raise ProtocolError("it sent a malformed manifest")


def encode_indices(indices: Sequence[int]) -> bytes:
    return b"".join(map(INDEX.pack, indices))


def _parse_signatures(fields: Sequence[object]) -> dict[int, str]:
    """Returns each encoded tensor's codec, by its position. A plain state has no such field."""
    match fields:
        case []:
            return {}
        case [dict(table)] if all(
            (type(at), type(text)) == (int, str) for at, text in table.items()
        ):
            return table
    raise ProtocolError("it sent a malformed manifest")
