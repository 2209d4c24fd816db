"""The benchmarks share these modules, which measure nothing themselves.

They shut a program into a network namespace, install and start hivemind, keep slow results and hold
results to their targets. They import neither peergrad nor any benchmark.
"""
