"""The codecs live here, with the ways to choose among them, their buckets and error feedback.

A `Codec` is what users see and write. The rest of the package works through a `BoundCodec`, which
checks all that a user's code does. Codecs keep no state, so any thread may run them. They touch
only tensors, and know nothing of peers.
"""
