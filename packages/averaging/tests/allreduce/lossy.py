"""The tests of lossy rounds share these codecs and helpers."""

import torch

from peergrad.averaging import (
    Codec,
    as_codec,
)

DENSE_AND_SPARSE = ["int8", "topk"]


class Grid(Codec):
    """A user's codec: multiples of a step. It overwrites its blocks, as it may."""

    block_size = 5

    def __init__(self, step=0.5):
        self._step = step

    def block_bytes(self, dtype):
        return self.block_size

    def encode_blocks(self, blocks):
        return blocks.div_(self._step).round_().to(torch.int8).view(torch.uint8)

    def decode_blocks(self, records, dtype):
        return records.view(torch.int8).to(dtype) * self._step


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def round_trip(codec, tensor):
    codec = as_codec(codec)
    return codec.decode(codec.encode(tensor), tensor.shape, tensor.dtype)
