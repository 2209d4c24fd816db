"""A training state lives here as plain data, with the hash chain that names it.

These are values and functions that any thread may use. They know nothing of peers or strategies.
"""
