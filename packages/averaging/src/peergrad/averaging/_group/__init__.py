"""A `Group` names the members of one round, and a `Schema` what they must have in common.

Both are immutable values, so any thread may hold them. They do no I/O.
"""
