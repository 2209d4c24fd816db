"""The members of one round, and the schema that they must have in common.

Both are immutable values, so any thread may hold them. They do no I/O.
"""
