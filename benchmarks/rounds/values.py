"""This module makes the values that the peers of a timed round average, and checks their mean."""

import zlib
from collections.abc import Iterator, Sequence

import torch

# The values repeat, so that checking them takes no memory. A prime shows up a misplaced chunk.
PERIOD = 249_989
# Of the largest value. A lossy codec's error comes twice: for the values, and for their mean.
TOLERANCES = {"none": 2**-18, "fp16": 2**-10, "int8": 2 / 254, "int4": 2 / 14}


class Values:
    """The peer of rank r holds r + 1 times one pattern."""

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        rank: int,
        peers: int,
        device: torch.device | None = None,
    ) -> None:
        pattern = torch.randn(PERIOD, generator=torch.Generator().manual_seed(0))
        self._pattern = pattern.repeat(2).to(device)
        self._rank, self._peers = rank, peers
        self.tensors = [torch.empty(tuple(shape), device=device) for shape in shapes]
        self.reset()

    def reset(self) -> None:
        for values, pattern in self._pieces():
            torch.mul(pattern, self._rank + 1, out=values)

    def hold_the_mean(self, codec: str) -> bool:
        limit = TOLERANCES[codec] * self._peers * self._pattern.abs().max().item()
        return all(
            values.sub(pattern, alpha=(self._peers + 1) / 2).abs_().max().item() <= limit
            for values, pattern in self._pieces()
        )

    def digest(self) -> int:
        digest = 0
        for values, _ in self._pieces():
            digest = zlib.crc32(values.cpu().numpy().data, digest)
        return digest

    def _pieces(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        start = 0
        for tensor in self.tensors:
            for values in torch.split(tensor.view(-1), PERIOD):
                yield values, self._pattern[start : start + len(values)]
                start = (start + len(values)) % PERIOD
