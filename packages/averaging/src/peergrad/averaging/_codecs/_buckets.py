"""Each tensor of a call takes a codec, and those with the same one travel as a bucket."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import torch
import xxhash

from peergrad.averaging._codecs._bound import BoundCodec, bind, working_dtype
from peergrad.averaging._codecs._choices import as_codec, choose, signature
from peergrad.averaging._codecs._codec import Codec, CodecChoice, TensorInfo
from peergrad.averaging._codecs._lossless import Lossless
from peergrad.utils import UsageError

CodecArgument: TypeAlias = str | CodecChoice | Sequence[str | CodecChoice]
Choices: TypeAlias = CodecChoice | tuple[CodecChoice, ...]


@dataclass(frozen=True, eq=False)
class Bucket:
    """Groups the tensors of one lossy codec and working dtype. Their payloads form one vector."""

    bound: BoundCodec
    sizes: dict[int, int] = field(default_factory=dict)
    """It has the bytes of each payload, by its tensor's index."""

    @property
    def is_sparse(self) -> bool:
        return self.bound.codec.is_sparse

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def split(self, flat: torch.Tensor) -> dict[int, torch.Tensor]:
        """Returns each tensor's payload, as a view of the bucket's `flat` bytes."""
        return dict(zip(self.sizes, torch.split(flat, list(self.sizes.values())), strict=True))


@dataclass(frozen=True)
class BucketPlan:
    """Says how each tensor of a call travels, by its index."""

    plain: list[int]
    """These tensors travel as they are."""
    buckets: list[Bucket]
    """These hold all the other tensors."""
    description: str
    """It is equal only for equal codecs, and short, since it travels in each round."""

    @classmethod
    def of(cls, codecs: Sequence[Codec], tensors: Sequence[torch.Tensor]) -> Self:
        distinct = {id(codec): codec for codec in codecs}  # A user's codec need not be hashable.
        signatures = {key: signature(codec) for key, codec in distinct.items()}
        plain: list[int] = []
        buckets: dict[tuple[str, torch.dtype], Bucket] = {}
        for index, (codec, tensor) in enumerate(zip(codecs, tensors, strict=True)):
            if isinstance(codec, Lossless):
                plain.append(index)
                continue
            if (key := (signatures[id(codec)], working_dtype(tensor.dtype))) not in buckets:
                buckets[key] = Bucket(bind(codec, tensor.dtype))
            buckets[key].sizes[index] = buckets[key].bound.payload_bytes(tensor.shape)
        description = _describe([signatures[id(codec)] for codec in codecs])
        return cls(plain, list(buckets.values()), description)

    def staged(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Returns those of the tensors that are in a bucket, and cannot be decoded in place."""
        places = ((index, each.bound) for each in self.buckets for index in each.sizes)
        return sorted(i for i, bound in places if not bound.can_decode_into(tensors[i]))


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
    names: Sequence[str] | None,
    roles: Sequence[str] | None,
) -> list[Codec]:
    if isinstance(choices, Lossless):
        return [choices] * len(tensors)
    if not isinstance(choices, tuple):
        choices = (choices,) * len(tensors)
    if len(choices) != len(tensors):
        raise UsageError(f"there are {len(choices)} codecs for {len(tensors)} tensors")
    codecs = []
    for index, (choice, tensor) in enumerate(zip(choices, tensors, strict=True)):
        name, role = names[index] if names else str(index), roles[index] if roles else ""
        info = TensorInfo(name=name, role=role, shape=tuple(tensor.shape), dtype=tensor.dtype)
        codecs.append(choose(choice, info))
    return codecs


def _describe(signatures: Sequence[str]) -> str:
    if len(counts := Counter(signatures)) == 1:
        return signatures[0]
    digest = xxhash.xxh3_64_hexdigest("\n".join(signatures).encode())
    return f"{', '.join(f'{n} x {text}' for text, n in counts.items())} in the order {digest}"
