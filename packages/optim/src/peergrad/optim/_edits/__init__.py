"""Notices what the user does to the weights between steps, and settles whether that counts.

The training thread owns it. `EditWatch` says which of its methods a snapshot's thread may use.
"""
