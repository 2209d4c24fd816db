"""Gives virtual time and a simulated network, on which the real protocol code runs unchanged.

A whole simulation lives on the thread that calls `Simulation.run`. It opens no socket and starts no
thread, and it reaches a node only as its `network` and its `runtime`.
"""

from peergrad.p2p.testing._host import Host, current_host
from peergrad.p2p.testing._loop import DeadlockError, VirtualTimeLoop
from peergrad.p2p.testing._simulation import Simulation
from peergrad.p2p.testing._writes import StreamWrite

__all__ = ["DeadlockError", "Host", "Simulation", "StreamWrite", "VirtualTimeLoop", "current_host"]
