"""Serving the run's state to peers that lack it, and downloading it from those that have it.

It belongs to the node's loop, and never changes the model.
"""
