"""The contract with strategies lives here. `_algorithm` opens with its rules.

It is private to this package. A strategy that keeps the rules need know nothing of threads, ranks,
joiners, replay or faults, and is not told where tensors live.
"""
