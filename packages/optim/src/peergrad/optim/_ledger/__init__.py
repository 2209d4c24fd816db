"""The ledger is what a run agrees on besides its tensors: its length, its data and its metric.

Every member of a round works out the next ledger from the same metadata, so nobody coordinates.
Nothing here touches a tensor or does any I/O.
"""
