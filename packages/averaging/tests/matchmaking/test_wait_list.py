"""A search follows a wait list that is revised under it."""

import asyncio
import math

import pytest
import torch

from peergrad.averaging import WaitList


async def test_a_peer_is_awaited_past_the_patience_until_it_is_struck_off(sim, swarm):
    *active, idle = await swarm.fixed(3)
    wait_list, started_at = WaitList({idle.id: math.inf}), sim.now
    calls = [peer.average([torch.ones(1)], wait_for=wait_list, patience=1) for peer in active]
    await asyncio.sleep(20)
    wait_list.revise({})
    await asyncio.gather(*calls)
    assert sim.now - started_at == pytest.approx(20, abs=0.1)


def test_a_search_that_has_ended_hears_of_no_revision():
    wait_list, heard = WaitList({}), []
    with wait_list.reporting_revisions(lambda: heard.append("during")):
        wait_list.revise({})
    wait_list.revise({})
    assert heard == ["during"]
