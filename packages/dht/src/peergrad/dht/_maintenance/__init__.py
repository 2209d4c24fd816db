"""Keeps the routing table full, and each key on its nearest nodes, in the background.

Its tasks run on the node's loop. They read the storage and make requests, and no user's call waits
for them, except for joining and leaving.
"""
