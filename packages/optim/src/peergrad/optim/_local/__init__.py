"""This rank's state, and how batches, rounds and snapshots change it.

`LocalState` belongs to the thread that is in a call on the `Optimizer`. Other threads get only its
`StateSource`, and the values in `_updates`. Nothing here uses asyncio or the network.
"""
