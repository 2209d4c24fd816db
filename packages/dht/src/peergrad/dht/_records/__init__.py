"""Defines what the table holds: keys, entries, the rule that merges them, and their checks.

These are values and functions with no I/O, which know nothing of other nodes. Users' validators
are called on the node's loop.
"""
