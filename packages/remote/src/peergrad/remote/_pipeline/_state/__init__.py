"""Keeps a peer on the run's history: it loads, serves and saves the state of its stage.

All of it belongs to the node's loop.
"""
