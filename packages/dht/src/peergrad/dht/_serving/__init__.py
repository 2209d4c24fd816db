"""Holds this node's replicas, and answers when others look up or store.

It belongs to the node's loop. It changes the storage and the routing table, and makes no request.
"""
