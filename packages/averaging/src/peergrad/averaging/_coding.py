"""Which codec each tensor of a call takes, and our payloads for those that take a lossy one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
import xxhash

from peergrad.averaging._codecs._choices import as_codec
from peergrad.averaging._codecs._codec import Codec, CodecChoice, TensorInfo, working_dtype
from peergrad.averaging._codecs._lossless import Lossless
from peergrad.utils import UsageError

CodecArgument: TypeAlias = str | CodecChoice | Sequence[str | CodecChoice]
Choices: TypeAlias = CodecChoice | tuple[CodecChoice, ...]


@dataclass(frozen=True, eq=False)
class Bundle:
    """The tensors that share a lossy codec and a working dtype. Their records travel as one run."""

    codec: Codec
    dtype: torch.dtype
    sizes: dict[int, int] = field(default_factory=dict)
    """Of each payload, by its tensor's index."""
    payloads: dict[int, torch.Tensor] = field(default_factory=dict)
    """Ours, on the CPU, if we contribute."""

    @property
    def record_bytes(self) -> int:
        return self.codec.block_bytes(self.dtype)

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def split(self, runs: Sequence[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
        """For each tensor, its part of each run."""
        pieces = [torch.split(run, list(self.sizes.values())) for run in runs]
        return {index: [each[at] for each in pieces] for at, index in enumerate(self.sizes)}


def check_choices(codec: CodecArgument) -> Choices:
    if isinstance(codec, str) or not isinstance(codec, Sequence):
        return as_codec(codec)
    return tuple(map(as_codec, codec))


def check_labels(name: str, labels: Sequence[str] | None, count: int) -> list[str] | None:
    if labels is None:
        return None
    if not (isinstance(labels, list | tuple) and all(isinstance(each, str) for each in labels)):
        raise UsageError(f"{name} must be a list of text, not {labels!r:.80}")
    if len(labels) != count:
        raise UsageError(f"there are {len(labels)} {name} for {count} tensors")
    return list(labels)


def choose_codecs(
    choices: Choices,
    tensors: Sequence[torch.Tensor],
    names: Sequence[str] | None = None,
    roles: Sequence[str] | None = None,
) -> list[Codec]:
    if isinstance(choices, Codec):
        return [choices] * len(tensors)
    if not isinstance(choices, tuple):
        choices = (choices,) * len(tensors)
    if len(choices) != len(tensors):
        raise UsageError(f"there are {len(choices)} codecs for {len(tensors)} tensors")
    codecs = []
    for index, (choice, tensor) in enumerate(zip(choices, tensors, strict=True)):
        name, role = names[index] if names else str(index), roles[index] if roles else ""
        info = TensorInfo(name=name, role=role, shape=tuple(tensor.shape), dtype=tensor.dtype)
        if not isinstance(codec := choice.codec_for(info), Codec):
            raise UsageError(f"{choice!r}.codec_for must return a Codec, not {codec!r:.80}")
        codecs.append(codec)
    return codecs


def describe_codecs(codecs: Sequence[Codec]) -> str:
    """Short, since it travels in each round, and equal only for equal codecs."""
    texts = {key: repr(codec) for key, codec in {id(each): each for each in codecs}.items()}
    in_order = [texts[id(codec)] for codec in codecs]
    if len(counts := Counter(in_order)) == 1:
        return in_order[0]
    digest = xxhash.xxh3_64_hexdigest("\n".join(in_order).encode())
    return f"{', '.join(f'{n} x {text}' for text, n in counts.items())} in the order {digest}"


def bundle_up(codecs: Sequence[Codec], tensors: Sequence[torch.Tensor]) -> list[Bundle]:
    bundles: dict[tuple[str, torch.dtype], Bundle] = {}
    for index, (codec, tensor) in enumerate(zip(codecs, tensors, strict=True)):
        if not isinstance(codec, Lossless):
            dtype = working_dtype(tensor.dtype)
            bundle = bundles.setdefault((repr(codec), dtype), Bundle(codec, dtype))
            bundle.sizes[index] = codec.payload_bytes(tensor.shape, dtype)
    return list(bundles.values())
