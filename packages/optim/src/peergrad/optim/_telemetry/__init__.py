"""What a peer tells people: the log of its steps, and the signed bulletins that monitors show.

The training thread writes the figures, and the node's loop sends them. Training never reads them.
"""
