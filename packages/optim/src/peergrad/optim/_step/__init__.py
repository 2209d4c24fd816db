"""The protocol of a global step lives here, with the two objects that drive it.

`StepDriver` belongs to the training thread, and decides when to call a step and when to apply one.
It gives requests to `RunClient`, which belongs to the node's loop and does the I/O. All that keeps
the run from forking is in `StepMachine`, which does none. Only the driver changes the model.
`RunDriver` extends it with the rest of a peer's life: resuming, waiting for data, ending, leaving.
"""
