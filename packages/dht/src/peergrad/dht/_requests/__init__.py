"""Asks other nodes, by one request, a batch of them, or a whole lookup.

It belongs to the node's loop. Every request of the package is sent from here, and each reply or
failure is noted in the routing table.
"""
