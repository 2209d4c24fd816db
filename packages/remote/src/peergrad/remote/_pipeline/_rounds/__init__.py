"""Takes a peer through a round: the plan, the passes, the averaging and the commit.

All of it belongs to the node's loop.
"""
