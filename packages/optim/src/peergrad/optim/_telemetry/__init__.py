"""What a peer tells people lives here: the log of its steps, and its bulletins for monitors.

The training thread writes the figures, and the node's loop sends them. Training never reads them.
"""
