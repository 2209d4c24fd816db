"""This benchmark compares `Adaptive` with fixed batch sizes.

`swarm` trains all the peers of one run in one process, on the simulated network and clock.
"""
