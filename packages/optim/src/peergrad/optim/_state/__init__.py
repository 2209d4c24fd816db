"""A training state lives here as plain data, with the hash chain that names it.

These are values and functions that any thread may use, except that gathering or splitting a sharded
tensor is a collective of the training threads. They know nothing of peers or strategies.
"""
