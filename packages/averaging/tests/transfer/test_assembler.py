"""Several threads may store chunks at once, and a change of state takes no second copy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from peergrad.averaging import (
    Lossless,
    SharedState,
)
from peergrad.averaging._transfer._assembler import StateAssembler
from peergrad.averaging._transfer._manifest import (
    MIN_CHUNK_BYTES,
)
from peergrad.averaging._transfer._server import HashedState

from .donors import (
    count_alive,
    noise,
    shared,
)


def test_a_chunk_that_is_being_written_holds_up_its_duplicate_and_no_other(monkeypatch):
    offer = shared(2 * MIN_CHUNK_BYTES)
    hashed = HashedState.of(offer, Lossless())
    first, second = (chunk.within(hashed.memory) for chunk in hashed.manifest.chunks)
    assembler, copy, copied = StateAssembler(hashed.manifest), np.copyto, []
    is_writing, may_finish = threading.Event(), threading.Event()

    def copy_the_first_slowly(place, data):
        if data is first:
            is_writing.set()
            assert may_finish.wait(30)
        copy(place, data)
        copied.append(data)

    monkeypatch.setattr(np, "copyto", copy_the_first_slowly)
    with ThreadPoolExecutor() as threads:
        original = threads.submit(assembler.store, 0, first)
        assert is_writing.wait(30)
        duplicate = threads.submit(lambda: (assembler.store(0, first), assembler.missing))
        assert assembler.store(1, second)
        may_finish.set()
        assert original.result()
        assert duplicate.result() == (True, [])
    assert copied == [second, first]
    assert torch.equal(assembler.unpack()["weights"], offer.state["weights"])


def test_an_earlier_state_goes_tensor_by_tensor_as_its_chunks_are_taken(no_gc, allocated):
    tensors = [noise(MIN_CHUNK_BYTES, seed) for seed in range(4)]
    old, new = (HashedState.of(SharedState(state=tensors[i:]), Lossless()) for i in (0, 1))
    earlier, alive = StateAssembler(old.manifest), []
    earlier.reuse(tensors)
    storages, later = allocated[:], StateAssembler(new.manifest)
    store = later.store
    later.store = lambda *chunk: alive.append(count_alive(storages)) or store(*chunk)
    later.inherit(earlier)
    assert (alive, count_alive(storages)) == ([4, 3, 2], 0)
    torch.testing.assert_close(later.unpack(), tensors[1:], rtol=0, atol=0)
