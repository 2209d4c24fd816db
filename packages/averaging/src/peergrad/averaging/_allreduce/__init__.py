"""The all-reduce of one group: a reduce-scatter and an all-gather, pipelined in chunks.

It runs on the node's loop, and prepares and applies tensors on worker threads. It stages its
results, and never writes to the caller's tensors before the commit.
"""
