"""This program measures what a peer costs beyond a plain loop: memory, bus traffic and time.

`__main__` directs the runs and holds them to their targets. Each is a `peer` process of its own,
which trains the `job`'s model.
"""
