"""Recovery serves the run's state to peers that lack it, and downloads it when we do.

It belongs to the node's loop. It reads the local state only through a `StateSource`, and never
changes it: a download comes back as updates, which the training thread applies. Only what no
other thread may read is served from inside `step()`, and only worker threads wait for the disk.
"""
