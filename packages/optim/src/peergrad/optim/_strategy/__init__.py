"""The contract between a strategy and the rest of the package.

It knows nothing of threads, ranks, joiners, replay or faults.
"""
