"""This benchmark measures how much of the peers' time goes into batches that count.

`job` defines the work and its log, `peer` does it with peergrad or hivemind in a process of its
own, and `score` reads the logs.
"""
