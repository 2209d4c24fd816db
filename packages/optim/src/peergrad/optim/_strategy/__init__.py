"""The contract with strategies lives here. `_algorithm` opens with its rules.

It knows nothing of threads, ranks, joiners, replay or faults, and does not say where tensors live.
"""
