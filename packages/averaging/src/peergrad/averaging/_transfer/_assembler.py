"""A state is put together in memory of its own, by methods that block and run on any thread."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from peergrad.averaging._errors import CodecError
from peergrad.averaging._tensors._bus import copy_across
from peergrad.averaging._tensors._device import Device
from peergrad.averaging._tensors._memory import bytes_of, empty
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.averaging._transfer._manifest import Manifest, hash_of
from peergrad.utils import ProtocolError


class StateAssembler:
    """Collects a manifest's chunks. Each is written for good once, if it matches its hash."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._packed = PackedState.empty(manifest.outline, max_bytes=manifest.decoded_size)
        self._payloads = {
            position: empty(each.nbytes, torch.uint8)
            for position, each in manifest.encodings.items()
        }
        self._memory = list(self._packed.raw())
        for position, payload in self._payloads.items():
            self._memory[position] = bytes_of(payload)
        self._stored = [False] * len(manifest.chunks)
        # A late duplicate must not be writing when the caller already has the tensors.
        self._writing = [threading.Lock() for _ in manifest.chunks]

    @property
    def missing(self) -> list[int]:
        return [index for index, stored in enumerate(self._stored) if not stored]

    def inherit(self, earlier: Self) -> None:
        """Takes the chunks of another manifest that are in this one too, and releases that one.

        Its tensors go one by one, and new memory counts only once it is written to. So the two
        together take little more than one state.
        """
        places, stored = defaultdict(list), defaultdict(list)
        for index in self.missing:
            places[self.manifest.hash_at(index)].append(index)
        for index, chunk in enumerate(earlier.manifest.chunks):
            if earlier._stored[index]:
                stored[chunk.tensor].append((chunk, earlier.manifest.hash_at(index)))
        memory = list(earlier._memory)
        earlier.release()
        while memory:
            for chunk, digest in stored[len(memory) - 1]:
                for index in places.pop(digest, ()):
                    self.store(index, chunk.within(memory))
            memory.pop()

    def reuse(self, local: Sequence[torch.Tensor | None]) -> None:
        """Takes the chunks that `local` has right, of tensors that have none yet.

        No other thread may be storing.
        """
        chunks, copied = self.manifest.chunks, set()
        begun = {chunk.tensor for chunk, stored in zip(chunks, self._stored, strict=True) if stored}
        for position, (ours, theirs) in enumerate(zip(self._packed.tensors, local, strict=False)):
            is_free = position not in self._payloads and position not in begun
            if is_free and theirs is not None and _can_stand_for(theirs, ours):
                copy_across([(ours, theirs.detach().to_dense())])
                copied.add(position)
        # It is the copy that is hashed, so the original needs no fence, and may be changing.
        for index, chunk in enumerate(chunks):
            if chunk.tensor in copied:
                self._stored[index] = self._matches(index, chunk.within(self._memory))

    def store(self, index: int, data: memoryview) -> bool:
        """Tells whether `data` is that chunk."""
        if not self._matches(index, data):
            return False
        with self._writing[index]:
            if (memory := self._memory) and not self._stored[index]:
                # numpy lets go of the GIL while it copies.
                np.copyto(np.asarray(self.manifest.chunks[index].within(memory)), data)
                self._stored[index] = True
        return True

    def decode(self) -> None:
        """Decodes the payloads, or raises `ProtocolError` if one cannot be decoded."""
        assert all(self._stored)
        # The order matters, since a `release` meanwhile takes the payloads first.
        tensors, payloads = self._packed.tensors, self._payloads
        try:
            for position, payload in payloads.items():
                bound = self.manifest.encodings[position].bound
                bound.require_finite(payload)
                bound.decode_sum([payload], [1.0], out=tensors[position])
        except CodecError as error:  # Another donor's payloads may do.
            raise ProtocolError(str(error)) from error

    def unpack(self) -> Any:
        assert all(self._stored)
        return self._packed.unpack()

    def release(self) -> None:
        """Lets go of the memory at once. Tracebacks may keep this object until the next GC."""
        self._memory, self._payloads = [], {}
        self._packed = PackedState.of(None)  # It goes last, for a `decode` that is running.

    def _matches(self, index: int, data: memoryview) -> bool:
        size = self.manifest.chunks[index].size
        return len(data) == size and hash_of(data) == self.manifest.hash_at(index)


def _can_stand_for(local: torch.Tensor, wanted: torch.Tensor) -> bool:
    is_readable = not (local.is_meta or Device.of(local.device).is_single_threaded)
    return is_readable and (local.dtype, local.shape) == (wanted.dtype, wanted.shape)
