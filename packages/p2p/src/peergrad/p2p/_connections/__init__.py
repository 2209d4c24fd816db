"""Dials and accepts a node's connections, keeps one for each peer, and routes their streams.

The `ConnectionManager` turns a socket into a `Connection` in the pool, whether the `Dialler` made
that socket or a listener did. Everything here belongs to the node's loop. It knows no protocol
that runs on a stream, so the way to open a relayed circuit is passed in.
"""
