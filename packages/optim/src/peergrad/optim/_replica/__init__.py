"""This rank's model, inner optimizer and scheduler, and the ranks that make up one peer.

They belong to the training thread. All that knows of devices or `torch.distributed` goes here.
"""
