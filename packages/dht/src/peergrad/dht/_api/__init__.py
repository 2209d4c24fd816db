"""Offers the table to users, as `AsyncDHT` and its blocking twin.

`AsyncDHT` builds the folders below and belongs to its node's loop. `DHT` may be called from any
other thread. `DHT.from_env()` reads `_environment`, and keeps a `_peer_cache` if that names one.
"""
