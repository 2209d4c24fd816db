"""Linux network namespaces stand in for hosts, NATs and links, for benchmarks and `tests/internet`.

`hosts` builds an internet with no way out from `namespaces` and a `delay_line`. They need root, and
import nothing of peergrad.
"""
