"""The protocol of a global step, and the two objects that drive it.

`StepDriver` belongs to the training thread, and `RunClient` to the node's loop.
"""
