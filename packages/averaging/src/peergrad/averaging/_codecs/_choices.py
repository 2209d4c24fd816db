"""A codec is looked up by its name, or chosen for each tensor by size, role or name."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch

from peergrad.averaging._codecs._bound import BoundCodec, blaming_codec
from peergrad.averaging._codecs._codec import Codec, CodecChoice, TensorInfo
from peergrad.averaging._codecs._floats import BFloat16, Float16
from peergrad.averaging._codecs._integers import Int4, Int8
from peergrad.averaging._codecs._lossless import Lossless
from peergrad.averaging._codecs._top_k import TopK
from peergrad.averaging._codecs._two_bits import Int2
from peergrad.utils import UsageError, require_int

NAMED: Mapping[str, Codec] = {
    "none": Lossless(),
    "fp16": Float16(),
    "bf16": BFloat16(),
    "int8": Int8(),
    "int4": Int4(),
    "int2": Int2(),
    "topk": TopK(),
}


def as_codec(codec: str | CodecChoice) -> CodecChoice:
    """Looks a name up. A `Codec`, or any other choice, is returned as it is."""
    if isinstance(codec, CodecChoice):
        return codec
    if isinstance(codec, str) and codec in NAMED:
        return NAMED[codec]
    names = ", ".join(map(repr, NAMED))
    raise UsageError(f"unknown codec {codec!r:.80}; give a Codec object, or one of {names}")


def name_of_codec(choice: CodecChoice) -> str:
    """Returns the name that `as_codec` knows it by, or else its `repr`."""
    return next((name for name, each in NAMED.items() if each == choice), None) or repr(choice)


def choose(choice: CodecChoice, tensor: TensorInfo) -> Codec:
    with blaming_codec(choice, "codec_for"):
        if not isinstance(codec := choice.codec_for(tensor), Codec):
            raise UsageError(f"it must return a Codec, not {codec!r:.80}")
    return codec


def signature(codec: Codec) -> str:
    """Returns what peers compare: its name, or its `repr` with the layout, which that may omit."""
    if name := next((name for name, each in NAMED.items() if each == codec), None):
        return name
    bound, kind = BoundCodec(codec, torch.float32), "sparse" if codec.is_sparse else "dense"
    return f"{codec!r} [{kind}, {bound.block_size} values in {bound.record_bytes} bytes]"


class BySize(CodecChoice):
    """Chooses `large` for tensors of at least `threshold` values, and `small` for the rest."""

    def __init__(
        self, threshold: int, *, large: str | CodecChoice, small: str | CodecChoice = "none"
    ) -> None:
        self._threshold = require_int("threshold", threshold, minimum=0)
        self._large, self._small = as_codec(large), as_codec(small)

    def codec_for(self, tensor: TensorInfo) -> Codec:
        is_large = math.prod(tensor.shape) >= self._threshold
        return (self._large if is_large else self._small).codec_for(tensor)


class ByRole(CodecChoice):
    """Chooses by role, as in `ByRole({"parameter": "int4", "optimizer": "bf16"})`."""

    def __init__(
        self, codecs: Mapping[str, str | CodecChoice], *, default: str | CodecChoice = "none"
    ) -> None:
        self._codecs, self._default = dict(sorted(_table(codecs).items())), as_codec(default)

    def codec_for(self, tensor: TensorInfo) -> Codec:
        return self._codecs.get(tensor.role, self._default).codec_for(tensor)


class ByName(CodecChoice):
    """Chooses by the first shell pattern that matches, as in `ByName({"*.weight": "int8"})`."""

    def __init__(
        self, codecs: Mapping[str, str | CodecChoice], *, default: str | CodecChoice = "none"
    ) -> None:
        self._codecs, self._default = _table(codecs), as_codec(default)

    def codec_for(self, tensor: TensorInfo) -> Codec:
        matches = (
            each for pattern, each in self._codecs.items() if fnmatchcase(tensor.name, pattern)
        )
        return next(matches, self._default).codec_for(tensor)


def _table(codecs: Mapping[str, str | CodecChoice]) -> dict[str, CodecChoice]:
    if not isinstance(codecs, Mapping) or not all(isinstance(key, str) for key in codecs):
        raise UsageError(f"codecs must be a dict from text to a codec, not {codecs!r:.80}")
    return {key: as_codec(codec) for key, codec in codecs.items()}
