"""The public averagers live here. They run matchmaking, the all-reduce and the commit for a call.

`AsyncAverager` handles a call and its attempts, and `Session` the group of one attempt. Both belong
to the node's loop, and `Averager` hands them calls from any other thread. Only this folder knows
all three parts of a round.
"""
