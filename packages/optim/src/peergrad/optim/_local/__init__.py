"""This rank's state, and how batches, rounds and snapshots change it.

It belongs to the training thread, and uses neither asyncio nor the network.
"""
