"""The replicas that this node holds, and what it answers when others look up or store.

It belongs to the node's loop. It changes the storage and the routing table, and makes no request.
"""
