"""The atomic commit lives here, by which the members of a round agree whether it took effect.

It belongs to the node's loop, does no I/O, and sees only a digest of the round's result.
"""
