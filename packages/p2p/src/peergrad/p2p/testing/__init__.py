"""Virtual time and a simulated network, on which the real protocol code runs unchanged."""

from peergrad.p2p.testing._host import Host, StreamWrite, current_host
from peergrad.p2p.testing._loop import DeadlockError, VirtualTimeLoop
from peergrad.p2p.testing._simulation import Simulation

__all__ = ["DeadlockError", "Host", "Simulation", "StreamWrite", "VirtualTimeLoop", "current_host"]
