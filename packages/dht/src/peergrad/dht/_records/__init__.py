"""What the table holds: keys, entries and the rule that merges them, and the checks on them.

These are values and functions with no I/O, which know nothing of other nodes. Users' validators
are called on the node's loop.
"""
