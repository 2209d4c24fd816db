"""This rank's state lives here, with the ways in which batches, rounds and snapshots change it.

`LocalState` belongs to the thread that is in a call on the `Optimizer`. Other threads get only its
`StateSource`, and the values in `_updates`. Nothing here uses asyncio or the network.
"""
