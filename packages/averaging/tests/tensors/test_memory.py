"""A list of tensors is read as one vector."""

import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peergrad.averaging import is_out_of_memory
from peergrad.averaging._tensors._memory import Chunk, TensorReader, empty


@given(st.lists(st.integers(0, 5), min_size=1).filter(any), st.data())
def test_a_chunk_reads_across_tensors(sizes, data):
    whole = torch.arange(float(sum(sizes)))
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = data.draw(st.integers(start + 1, len(whole)))
    reading = TensorReader(whole.split(sizes)).read(Chunk(torch.float32, start, stop), None)
    assert torch.equal(
        torch.frombuffer(asyncio.run(reading), dtype=torch.float32), whole[start:stop]
    )


def test_a_host_with_no_memory_raises_torchs_own_error():
    with pytest.raises(RuntimeError, check=is_out_of_memory):
        empty(2**60, torch.uint8)
