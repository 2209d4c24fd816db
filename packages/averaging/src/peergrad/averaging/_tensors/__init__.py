"""Tensors and their memory: checks, staging areas, packing, and exact reductions.

These are plain functions and containers that any thread may use. They know nothing of peers.
"""
