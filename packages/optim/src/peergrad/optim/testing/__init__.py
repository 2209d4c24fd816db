"""Runs whole trainings on the virtual time and simulated network of `peergrad.p2p.testing`.

Everything here runs on the simulation's one thread, and drives the same code as `Optimizer` does.
"""

from peergrad.optim.testing._conformance import ConformanceReport, check_strategy
from peergrad.optim.testing._peer import SimulatedPeer

__all__ = ["ConformanceReport", "SimulatedPeer", "check_strategy"]
