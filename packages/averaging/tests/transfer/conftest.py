"""These fixtures watch the memory that a state takes."""

import gc
import weakref

import pytest

from peergrad.averaging import (
    PackedState,
)


@pytest.fixture
def no_gc():
    """A state can take gigabytes, so freeing it must not wait for the collector."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def allocated(monkeypatch):
    """Weak references to the memory of each tensor that a download allocates."""
    storages, empty = [], PackedState.empty

    def note(outline, **options):
        packed = empty(outline, **options)
        storages.extend(weakref.ref(t.untyped_storage()) for t in packed.tensors if not t.is_meta)
        return packed

    monkeypatch.setattr(PackedState, "empty", note)
    return storages
