"""The built-in strategies live here, each with its public settings and its algorithm.

Of this package they import only `_strategy`, so they can do nothing that a user's could not.
"""
