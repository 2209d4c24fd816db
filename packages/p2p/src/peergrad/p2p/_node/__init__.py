"""Offers the node to users, with its options, and its blocking twin.

`AsyncNode` builds the folders below and belongs to the loop that starts it. `Node` owns a thread
with such a loop, and is the only thing here that other threads may call.
"""
