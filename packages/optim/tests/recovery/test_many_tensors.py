"""A model of very many tensors, as a mixture of experts has, trains, is joined and is saved."""

import asyncio

import pytest
import torch

from peergrad.averaging._group._group import MAX_ADDRESSES_BYTES, MAX_GROUP_SIZE, MAX_METADATA_BYTES
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.optim import Synchronous, load_checkpoint, save_checkpoint
from peergrad.optim._local._round_metadata import RoundMetadata
from peergrad.optim._state._hyperparameters import MAX_ENCODED_BYTES
from peergrad.optim._state._state import digest_of
from peergrad.optim.testing import SimulatedPeer
from peergrad.utils import serialize


@pytest.mark.large
async def test_a_model_of_20_000_tensors_is_joined_and_saved(sim, connect, tmp_path):
    async def start():
        host = sim.add_host(delay=0.05)
        model = torch.nn.ParameterList(torch.randn(4) for _ in range(20_000))
        peer = SimulatedPeer(
            torch.optim.AdamW(model.parameters()),
            await connect(host),
            host=host,
            run_id="run",
            strategy=Synchronous(target_batch_size=1),
            model=model,
            min_peers=len(peers) + 1,
        )
        peers[await peer.start()] = model
        return peer

    async def step(peer):
        for weight in peers[peer].parameters():
            weight.grad = torch.ones(4)
        await asyncio.sleep(1)  # A batch takes no virtual time by itself.
        await peer.step(batch_size=1)

    peers = {}
    await step(first := await start())
    began_at, second = sim.now, await start()
    assert sim.now - began_at < 60, "a round trip for each tensor would take hours"
    await asyncio.gather(step(first), step(second))
    assert len(second.last_round.weights) == 2
    save_checkpoint(second.state_dict(), tmp_path / "saved")
    assert digest_of(load_checkpoint(tmp_path / "saved")) == first.shared_digest()


def test_an_invitation_has_room_for_each_members_mask_of_100_000_tensors():
    largest = RoundMetadata(used=bytes(100_000 // 8), settings=bytes(MAX_ENCODED_BYTES))
    assert len(serialize(largest.to_tree())) + 2**12 < MAX_METADATA_BYTES
    member_bytes = MAX_METADATA_BYTES + MAX_ADDRESSES_BYTES + 2**10
    assert MAX_GROUP_SIZE * member_bytes < MembershipLimits().max_frame_bytes
