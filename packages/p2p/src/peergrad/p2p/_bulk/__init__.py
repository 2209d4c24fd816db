"""Spreads a connection's bulk data over further TCP connections, where one cannot fill the path.

As in Multipath TCP, those are called subflows. A `BulkChannel` sends numbered chunks over the
subflows of one connection, and the node's `SubflowController` decides how many each should use.
Everything here belongs to the node's loop. It knows nothing of streams, or of how to dial.
"""
