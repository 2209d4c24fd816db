"""Who is there: the listing in the DHT, the links between peers, and what each says of itself.

All of it belongs to the node's loop. It knows nothing of tensors or rounds.
"""
