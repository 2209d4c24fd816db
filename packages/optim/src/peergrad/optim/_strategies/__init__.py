"""The built-in strategies live here, each with its public settings and its algorithm.

Of this package they import only the contract in `_strategy`, which shows that it is enough.
"""
