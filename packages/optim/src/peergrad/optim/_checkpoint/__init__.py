"""The stored forms of a training state live here, with the checks of one that is loaded.

These are plain functions that any thread may call. They touch files, and never the network.
"""
