"""Callers and servers share these: how a server is named, and how a request reaches it.

Each request has a stream of its own, which carries one message of a `TensorChannel` each way.
`_wire.proto` defines their headers. A caller that gives up resets the stream.
"""
