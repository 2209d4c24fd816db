"""The public averagers, which run matchmaking, the all-reduce and the commit for each call.

`AsyncAverager` belongs to the node's loop, and `Averager` hands it calls from any other thread.
"""
