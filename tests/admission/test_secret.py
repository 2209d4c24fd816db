"""One secret on the node guards all that is built on it."""

import pytest
import torch

from peergrad.averaging import Averager, FixedPeers, RoundTimeoutError
from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous
from peergrad.p2p import Node, RefusedError

SECRET = "correct horse battery staple"


def join_run(dht):
    model = torch.nn.Linear(2, 1)
    inner, strategy = torch.optim.SGD(model.parameters()), Synchronous(target_batch_size=1)
    return model, Optimizer(inner, dht, run_id="run", strategy=strategy)


def test_members_load_the_state_and_a_stranger_reaches_no_service():
    with DHT(secret=SECRET) as first, DHT(first.addresses, secret=SECRET) as second:
        (model, _running), (loaded, _joined) = join_run(first), join_run(second)
        assert torch.equal(model.weight, loaded.weight)
        protocols = second.node.identify(first.peer_id).protocols
        assert {"dht", "averaging", "allreduce", "state"} <= {p.split("/")[2] for p in protocols}
        with Node() as stranger:
            with pytest.raises(RefusedError):
                stranger.connect(first.addresses)
            for protocol in protocols:
                with pytest.raises(RefusedError, match="secret is missing"):
                    stranger.run(stranger.core.open_stream(first.peer_id, protocol))


def test_a_stranger_on_a_fixed_list_is_not_averaged_with():
    with Node(secret=SECRET) as member, Node(secret=SECRET + "!") as stranger:
        listed = [*member.addresses, *stranger.addresses]
        averagers = [Averager(FixedPeers(node, listed), "name") for node in (member, stranger)]
        for call in [each.submit([torch.ones(1)], timeout=0.5) for each in averagers]:
            with pytest.raises(RoundTimeoutError):
                call.result()
        assert member.peers == stranger.peers == ()
