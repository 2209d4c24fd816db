"""Each part of what donors send and users load, replaced by junk or left out."""

import contextlib
import copy

import pytest
import torch

from peergrad.optim import DiLoCo, PowerSGD, Synchronous
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._state._description import Description
from peergrad.utils import MismatchError, ProtocolError, UsageError

JUNK = [None, "text", b"", [], {}, torch.ones(7, 7)]


def damaged(tree, path=()):
    """Yields the path of each damage, and the tree with it."""
    for junk in JUNK:
        yield (*path, junk), junk
    if isinstance(tree, dict):
        for key in tree:
            yield (*path, key, "left out"), {k: v for k, v in tree.items() if k != key}
            yield from ((at, tree | {key: each}) for at, each in damaged(tree[key], (*path, key)))
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            for at, each in damaged(item, (*path, index)):
                yield at, type(tree)([*tree[:index], each, *tree[index + 1 :]])


@pytest.fixture(
    params=[
        (Synchronous(target_batch_size=4), 1),
        (PowerSGD(target_batch_size=4, rank=1), 4),
        (DiLoCo(inner_steps=1, codec="int4"), 1),
    ],
    ids=lambda param: type(param[0]).__name__,
)
def trained(join, request):
    async def trained():
        peer = await join(strategy=request.param[0], width=request.param[1])
        await peer.train(1)
        return peer

    return trained


@pytest.mark.parametrize("what", ["round", "snapshot", "description"])
async def test_a_donors_damaged_answer_is_a_protocol_error_or_a_mismatch(trained, what):
    worker = (peer := await trained()).local.source
    tree, check = {
        "round": (peer.applied_rounds[0], lambda t: worker.check_round(Round.from_tree(t))),
        "snapshot": (worker.snapshot(), lambda t: worker.check_snapshot(Snapshot.from_tree(t))),
        "description": (
            worker.description,
            lambda t: worker.description.require_like(Description.from_tree(t), "them"),
        ),
    }[what]
    refused = 0
    for _, each in damaged(tree.to_tree()):
        refused += 1
        with contextlib.suppress(ProtocolError, MismatchError):
            check(each)
            refused -= 1
    assert refused > 50


@pytest.mark.large
async def test_a_damaged_checkpoint_is_refused_or_loads_and_trains(trained):
    peer = await trained()
    worker, checkpoint, failures = peer.local, copy.deepcopy(peer.local.checkpoint()), []
    for path, each in damaged(checkpoint):
        try:
            snapshot = worker.read_checkpoint(each)
        except UsageError:
            assert worker.checkpoint()["state_digest"] == checkpoint["state_digest"]
            continue
        try:
            await peer.drive(peer.driver.load(snapshot))
            await peer.train(peer.step + 1)
        except Exception as error:
            failures.append((path, error))
        await peer.drive(peer.driver.load(worker.read_checkpoint(checkpoint)))
    assert failures == []
