"""The rendezvous that makes a `Group` of the peers that are ready.

It belongs to the node's loop, does no I/O, and knows nothing of the commit or the all-reduce.
"""
