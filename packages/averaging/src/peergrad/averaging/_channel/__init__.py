"""Tensors cross a stream here, as raw chunks from a peer that must keep them coming.

A round's members know each other's shapes, so they use `ChunkStream` alone. `TensorChannel` adds an
outline in front of the chunks, for trees of tensors that the receiver does not expect. Both belong
to the node's loop, while an `EncodedTree` is made and decoded on the thread that owns the tensors.
"""
