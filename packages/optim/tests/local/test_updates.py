"""A round's history names all of the round that decides the step."""

from dataclasses import replace

import pytest
import torch

from peergrad.optim import PowerSGD, Synchronous
from peergrad.optim._local._updates import Round
from peergrad.utils import ProtocolError


def with_one_bit_flipped(tensor):
    copy = tensor.clone()
    copy.view(-1).view(torch.uint8)[0] ^= 1
    return copy


def alterations(sound):
    result, (peer,) = sound.result, sound.result.weights
    for index, mean in enumerate(sound.means):
        means = [*sound.means[:index], with_one_bit_flipped(mean), *sound.means[index + 1 :]]
        yield replace(sound, means=means)
    for index, buffer in sound.buffers.items():
        yield replace(sound, buffers=sound.buffers | {index: with_one_bit_flipped(buffer)})
    yield replace(sound, buffers={})
    yield replace(sound, trainable=b"\0" + sound.trainable[1:])
    yield replace(sound, result=replace(result, id="another"))
    yield replace(sound, result=replace(result, weights={peer: result.weights[peer] + 0.5}))
    yield replace(sound, result=replace(result, metadata={peer: result.metadata[peer][::-1]}))
    yield replace(sound, parent=sound.parent.branch(b""))
    yield replace(sound, history=replace(sound.history, samples=10**6))


@pytest.mark.parametrize(
    "strategy",
    [Synchronous(target_batch_size=4, codec="int4"), PowerSGD(target_batch_size=4, rank=1)],
    ids=["payloads", "two collectives"],
)
def test_a_replayed_round_is_refused_if_any_part_was_altered(learner, wrap, monkeypatch, strategy):
    rounds, after = [], Round.after
    monkeypatch.setattr(Round, "after", lambda *a, **k: rounds.append(after(*a, **k)) or rounds[-1])
    alone = learner(norm=True)
    alone.train(opt := wrap(alone, strategy=strategy), 1)
    replayed = Round.from_tree(rounds[0].to_tree())
    replayed.verify()
    assert replayed.history.digest.hex() == opt.state_dict()["history"]["digest"]
    for each in alterations(replayed):
        with pytest.raises(ProtocolError, match="is not the one that its history names"):
            Round.from_tree(each.to_tree()).verify()
