"""The built-in strategies live here, each with its public settings and its algorithm.

Of this package they import only the public contract in `strategy`, which shows that it is enough.
"""
