"""Defines the package's vocabulary: peer ids, keys, addresses, errors and libp2p's framing.

These are values and parsers, which any thread may use. They open no socket, and import nothing
else of the package but the generated messages.
"""
