"""Defines the form of the learning rate and the like, in a state and in a round's metadata."""

import zlib
from typing import Any, TypeAlias

from peergrad.utils import ProtocolError, deserialize, serialize

# They choose a kernel for this machine, and say nothing about the training.
MACHINE_OPTIONS = ("foreach", "fused", "capturable")
# They must fit in a round's metadata, beside the rest of it.
MAX_ENCODED_BYTES = 12 * 2**10
MAX_DECODED_BYTES = 2**22

Values: TypeAlias = dict[tuple[int, str], Any]
"""Each key is the index of a parameter group and the name of the setting."""
Overruled: TypeAlias = dict[str, tuple[Any, Any]]
"""For the name of each setting that we had proposed otherwise, it has ours and the run's."""


def shared_settings(group: dict[str, Any]) -> dict[str, Any]:
    left_out = (*MACHINE_OPTIONS, "params", "param_names")
    return {key: group[key] for key in sorted(group) if key not in left_out}


def encode(values: Values) -> bytes:
    return zlib.compress(serialize(list(values.items())))


def decode(encoded: bytes | None) -> Values:
    """All peers see the same bytes, so all of them ignore the same broken ones."""
    try:
        data = zlib.decompressobj().decompress(encoded or b"", MAX_DECODED_BYTES)
        return dict(deserialize(data))
    except (zlib.error, ProtocolError, TypeError, ValueError):
        return {}
