"""A peer's work becomes the payloads of a round here, and a round's payloads become means again.

The training thread does both. Only a strategy with several collectives goes on, between those, on a
worker thread.
"""
