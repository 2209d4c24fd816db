"""Gives a framework's training loader an order that no other peer has."""

from peergrad.optim._frameworks._ordering._loaders import PeerOrder

__all__ = ["PeerOrder"]
