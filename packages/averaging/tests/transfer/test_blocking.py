"""The blocking twin works on real sockets and threads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from peergrad.averaging import (
    SharedState,
    StateTransfer,
)
from peergrad.dht import DHT
from peergrad.p2p import Node
from peergrad.utils import (
    ClosedError,
    UsageError,
)

from .donors import (
    MB,
    NAME,
    assert_same,
    noise,
    shared,
)


def test_the_blocking_twin_downloads_from_two_donors():
    offer = shared(20 * MB, version=3)
    with (
        DHT() as first,
        DHT(first.addresses) as second,
        DHT(first.addresses) as third,
        StateTransfer(first, NAME, provide=lambda _: offer),
        StateTransfer(second, NAME, provide=lambda _: offer),
        StateTransfer(third, NAME) as transfer,
    ):
        got = transfer.download([first.peer_id, second.peer_id])
        assert_same(got, offer)
        assert sum(got.donors.values()) == 20 * MB
    transfer.close()
    with pytest.raises(ClosedError):
        transfer.download([first.peer_id])


def test_the_blocking_twin_takes_a_codec():
    with (
        DHT() as first,
        DHT(first.addresses) as second,
        StateTransfer(first, NAME, provide=lambda _: shared(MB), codec="bf16"),
        StateTransfer(second, NAME, codec="bf16") as transfer,
    ):
        got = transfer.download([first.peer_id])
    assert torch.equal(got.state["weights"], noise(MB).bfloat16().float())


def test_calls_of_a_blocking_provide_run_side_by_side_off_the_loop():
    calls = 40  # More than any node has workers.
    all_have_begun = threading.Barrier(calls, timeout=30)

    def provide(request):
        all_have_begun.wait()
        return SharedState(state=torch.tensor(request))

    with (
        Node() as donor,
        Node(donor.addresses) as node,
        StateTransfer(donor, NAME, provide=provide),
        StateTransfer(node, NAME) as transfer,
    ):
        downloads = [transfer.core.download([donor.peer_id], request=n) for n in range(calls)]
        futures = list(map(node.submit, downloads))
        assert [future.result().state.item() for future in futures] == list(range(calls))
        threads = [t for t in threading.enumerate() if t.name.startswith("peergrad-provide")]
    assert len(threads) >= calls
    for thread in threads:
        thread.join(30)
    assert not any(thread.is_alive() for thread in threads)


def test_closing_the_blocking_twin_ends_a_download_on_another_thread():
    asked, may_return = threading.Event(), threading.Event()

    def provide(_):
        asked.set()
        may_return.wait(30)

    with (
        Node() as donor,
        Node(donor.addresses) as node,
        StateTransfer(donor, NAME, provide=provide),
        StateTransfer(node, NAME) as transfer,
        ThreadPoolExecutor() as caller,
    ):
        download = caller.submit(transfer.download, [donor.peer_id])
        assert asked.wait(30)
        transfer.close()
        may_return.set()
        with pytest.raises(ClosedError):
            download.result()


def test_the_blocking_twin_refuses_an_async_provide():
    with Node() as node, pytest.raises(UsageError, match="provide must be a plain function"):
        StateTransfer(node, NAME, provide=asyncio.sleep)
