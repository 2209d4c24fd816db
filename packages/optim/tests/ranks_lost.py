"""One of two ranks, of which the first is lost with its sockets open: ranks_lost.py HOW PORT RANK.

The first rank holds the store, as it does without `torchrun`. It prints the port that it has taken.
"""

import logging
import os
import signal
import socket
import sys

import pytest
import torch.distributed as dist

from peergrad.optim._replica import _rank_group
from peergrad.optim._replica._ranks import Ranks
from peergrad.utils import ClosedError

how, port, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if rank == 0:
    listener = socket.create_server(("127.0.0.1", 0))
    print(port := listener.getsockname()[1], flush=True)
    store = dist.TCPStore("127.0.0.1", port, 2, True, master_listen_fd=listener.detach())
else:
    store = dist.TCPStore("127.0.0.1", port, 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
ranks = Ranks(dist.group.WORLD)
dist.barrier()

if rank == 0 and how == "frozen":
    os.kill(os.getpid(), signal.SIGSTOP)
elif rank == 0:
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    sys.stdin.read()  # The child lives until the test ends.
    os._exit(0)
else:
    if how == "frozen":
        _rank_group.FIRST_WARNING_SECONDS = 1
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
    with pytest.raises(ClosedError) as raised, ranks.call("test"):
        ranks.barrier("test")
    print(raised.value, flush=True)
