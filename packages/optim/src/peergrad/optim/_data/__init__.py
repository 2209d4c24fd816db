"""The data loaders live here. They belong to the training thread, and talk only to an `Optimizer`.

`SwarmDataLoader` trains on this peer's lease of a dataset that all peers have. `AdaptiveDataLoader`
is for data that is a peer's own.
"""
