"""Servers announce their modules in the DHT, and callers look them up there.

`_records` defines the keys and values, `_announcer` is the server's side and `_directory` the
caller's. All belong to the node's loop.
"""
