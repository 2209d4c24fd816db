"""Speaks the small libp2p protocols that every node serves: identify, ping and perf.

They run on the node's loop, and touch only the stream or the connection that they are given.
"""
