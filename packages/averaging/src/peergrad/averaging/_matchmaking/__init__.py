"""Matchmaking lives here: the rendezvous that makes a `Group` of the peers that are ready.

It belongs to the node's loop. `Matchmaker` does no I/O, and `Rendezvous` runs it on the
membership's links. It knows nothing of the commit or the all-reduce.
"""
