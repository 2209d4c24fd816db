"""The membership service knows who is there, and what each peer says about itself.

It belongs to the node's loop. It reads the DHT and keeps one link to each peer, and knows nothing
of tensors, rounds or training. Matchmaking, the commit and a run's progress all ride on its links,
so they see the same peers and hear of changes in the same order.
"""
