"""This rank's model, inner optimizer and scheduler live here, with the ranks of one peer.

They belong to the training thread. All that knows of devices or `torch.distributed` goes here.
"""
