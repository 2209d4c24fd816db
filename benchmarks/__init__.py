"""The benchmarks are programs, which `python -m` runs from the repository's root.

Each folder but `harness` measures one subject, and its `peer.py` is the child process. A child that
may run hivemind does so in an environment without peergrad, so it imports either only inside a
function, and no `__init__.py` imports anything.
"""
