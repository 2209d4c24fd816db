"""Users' reads and writes, each made of lookups and of requests to a key's replicas.

They run on the node's loop. They may use this node's own storage through its service, and know
nothing of the background work.
"""
