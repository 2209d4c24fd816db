"""This rank's model, inner optimizer and scheduler live here, with the ranks of one peer.

They belong to the training thread. The ranks talk through `Ranks`, except that sharded tensors are
gathered and split by `_state/_shards.py`.
"""
