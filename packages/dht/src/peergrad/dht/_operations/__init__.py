"""Carries out users' reads and writes, by lookups and by requests to a key's replicas.

They run on the node's loop. They may use this node's own storage through its service, and know
nothing of the background work.
"""
