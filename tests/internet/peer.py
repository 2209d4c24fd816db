"""A process on one of the laboratory's hosts. Each line of its input calls a method of `Peer`."""

import asyncio
import dataclasses
import hashlib
import json
import logging
import os
import resource
import sys
import threading
import time
import traceback

from peergrad.dht import DHT
from peergrad.p2p import AsyncNode, PeerId
from tools.worker import say, wait_for_command

BATCH_SECONDS = 0.02


class Peer:
    def __init__(self):
        self._steps = []
        self._stepped = threading.Condition()

    def join(self, initial_peers, **options):
        self._dht = DHT(initial_peers, **options)
        return str(self._dht.peer_id)

    def close(self):
        self._dht.close()

    def addresses(self):
        return [str(address) for address in self._dht.addresses]

    def reachability(self):
        self._wait_until(lambda node: node.reachability != "unknown")
        return self._dht.node.reachability

    def relay_usage(self):
        return dataclasses.asdict(self._dht.node.relay_usage)

    def wait_for_relays(self, count):
        self._wait_until(
            lambda node: len({each.relay for each in node.addresses} - {None}) == count
        )

    def ping(self, peer_id):
        return self._dht.node.ping(PeerId.parse(peer_id))

    def is_relayed(self, peer_id):
        """Pings the peer first, wherever it is."""
        self.ping(peer_id)
        return self._dht.node.is_relayed(PeerId.parse(peer_id))

    def train(self, values=100_000, min_peers=1):
        """Joins the run, and trains in the background from then on."""
        import torch

        from peergrad.optim import Optimizer, Synchronous

        torch.seed()
        weights = torch.randn(values, requires_grad=True)
        optimizer = Optimizer(
            torch.optim.SGD([weights], lr=0.1, momentum=0.9),
            self._dht,
            run_id="test",
            strategy=Synchronous(target_batch_size=24),
            batch_size=1,
            min_peers=min_peers,
        )

        def train():
            while True:
                time.sleep(BATCH_SECONDS)  # In place of a GPU.
                weights.grad = torch.randn_like(weights)
                before = optimizer.global_step
                optimizer.step()
                if optimizer.global_step != before:
                    self._record(optimizer, weights.detach().numpy())

        threading.Thread(target=train, daemon=True).start()
        return optimizer.global_step

    def next_steps(self, count, members):
        """Waits for `count` new steps in a row that had that many members, and returns them."""
        with self._stepped:
            known = len(self._steps)
            self._stepped.wait_for(
                lambda: (
                    [len(each["members"]) for each in self._steps[known:][-count:]]
                    == [members] * count
                )
            )
            return self._steps[-count:]

    def steps(self, until=0):
        with self._stepped:
            self._stepped.wait_for(lambda: self._steps and self._steps[-1]["step"] >= until)
            return list(self._steps)

    def limit_descriptors(self, count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))

    def descriptors(self):
        return len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    def gather_crowd(self, size, seeds, seed_id):
        """Starts nodes that stay open, and returns how many the seed then still answers."""

        async def gather():
            nodes = [
                await AsyncNode(seeds, listen=(), admission="open").start() for _ in range(size)
            ]
            self._crowd = nodes
            return len([await node.ping(PeerId.parse(seed_id)) for node in nodes])

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return asyncio.new_event_loop().run_until_complete(gather())

    def _wait_until(self, condition):
        async def wait(node):
            async for _ in node.watch_addresses():
                if condition(node):
                    return

        self._dht.node.run(wait(self._dht.node.core))

    def _record(self, optimizer, weights):
        """A step that was loaded from a peer has no round, and so no members."""
        result = optimizer.last_round
        step = {
            "step": optimizer.global_step,
            "digest": hashlib.sha256(weights).hexdigest(),
            "members": sorted(map(str, result.weights)) if result else [],
            "excluded": list(result.excluded.values()) if result else [],
            "attempts": result.attempts if result else 0,
            "bytes_sent": result.bytes_sent if result else 0,
        }
        with self._stepped:
            self._steps.append(step)
            self._stepped.notify_all()


class EndOnError(logging.Handler):
    """A background task that fails can only log."""

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            os._exit(1)


def main():
    handlers = [logging.StreamHandler(), EndOnError()]
    form = f"%(asctime)s {sys.argv[1]} %(name)s: %(message)s"
    logging.basicConfig(level=logging.DEBUG, format=form, handlers=handlers)
    threading.excepthook = lambda failure: (traceback.print_exception(failure[1]), os._exit(1))
    peer = Peer()
    while True:
        method, arguments, keywords = json.loads(wait_for_command())
        say(result=getattr(peer, method)(*arguments, **keywords))


if __name__ == "__main__":
    main()
