"""A parcel is what one stage sends another of one micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from peergrad.averaging import CodecChoice, EncodedTree, Lossless
from peergrad.optim import tensors_in
from peergrad.remote._trees import with_tensors
from peergrad.utils import ProtocolError

_PLACEHOLDER, _HOST = torch.empty(0), torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Parcel:
    """Going forward it has activations, constants and targets, and going back only gradients.

    Only tensors that need a gradient take the codec, so masks, positions and targets stay exact.
    """

    trees: Sequence[EncodedTree] = ()
    differentiable: Sequence[int] = ()
    rows: int = 0

    @property
    def is_void(self) -> bool:
        """If so, its micro-batch does not count."""
        return not self.trees

    @cached_property
    def nbytes(self) -> int:
        return sum(payload.nbytes for tree in self.trees for payload in tree.payloads)

    @classmethod
    def of_outputs(cls, outputs: Any, targets: EncodedTree, rows: int, codec: CodecChoice) -> Self:
        tensors = tensors_in(outputs)
        differentiable = [at for at, each in enumerate(tensors) if each.requires_grad]
        activations = EncodedTree.of({"activations": [tensors[at] for at in differentiable]}, codec)
        # They are copied, since one may be a buffer that the next pass changes.
        constants = (_PLACEHOLDER if each.requires_grad else each for each in tensors)
        rest = EncodedTree.of({"outputs": with_tensors(outputs, constants)}, Lossless()).copy()
        return cls([activations, rest, targets], differentiable, rows)

    @classmethod
    def of_gradients(cls, gradients: Sequence[torch.Tensor | None], codec: CodecChoice) -> Self:
        return cls([EncodedTree.of({"gradients": list(gradients)}, codec)])

    @property
    def targets(self) -> EncodedTree:
        return self.trees[2]

    def open_inputs(self, device: torch.device) -> tuple[Any, list[torch.Tensor]]:
        """Returns the next stage's inputs, and the leaves that will get their gradients."""
        match [each.decode(device) for each in self.trees[:-1]]:
            case [{"activations": list(leaves)}, {"outputs": outputs}] if self._fits(
                leaves, tensors := tensors_in(outputs)
            ):
                for at, leaf in zip(self.differentiable, leaves, strict=True):
                    tensors[at] = leaf.requires_grad_().clone()  # A stage may write to its inputs.
                return with_tensors(outputs, tensors), leaves
        raise ProtocolError("the activations of a micro-batch are malformed")

    def open_gradients(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        match [each.decode(outputs[0].device if outputs else _HOST) for each in self.trees]:
            case [{"gradients": list(gradients)}] if len(gradients) == len(outputs) and all(
                each is None or getattr(each, "shape", None) == output.shape
                for each, output in zip(gradients, outputs, strict=True)
            ):
                return gradients
        raise ProtocolError("the gradients of a micro-batch are malformed")

    def _fits(self, leaves: list[Any], tensors: list[torch.Tensor]) -> bool:
        return (
            len(leaves) == len(self.differentiable)
            and all(at < len(tensors) for at in self.differentiable)
            and all(
                torch.is_tensor(e) and (e.is_floating_point() or e.is_complex()) for e in leaves
            )
        )


VOID = Parcel()


def open_targets(tree: EncodedTree, device: torch.device) -> Any:
    match tree.decode(device):
        case {"targets": targets}:
            return targets
    raise ProtocolError("the targets of a micro-batch are malformed")
