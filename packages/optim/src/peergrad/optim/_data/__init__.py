"""The data loader lives here. Its batches follow this peer's part of the swarm's target.

It belongs to the training thread, and talks only to an `Optimizer`.
"""
