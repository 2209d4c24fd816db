"""Gives a framework's training loader an order that no other peer has.

The adapters use only `PeerOrder`, on the training thread. What it puts into a loader also runs in
that loader's workers, and touches nothing but the data and its random generators.
"""
