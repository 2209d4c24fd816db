"""The all-reduce of one group lives here: a reduce-scatter and an all-gather, pipelined in chunks.

`_input` prepares a call's tensors, `_all_reduce` runs one attempt, and `_apply` writes a committed
result. The first and the last run on worker threads, and all else belongs to the node's loop. It
opens streams and stages results, and knows nothing of matchmaking or the commit. Only `_apply`
writes to the caller's tensors.
"""
