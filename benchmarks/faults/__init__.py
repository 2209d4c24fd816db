"""This benchmark kills, freezes and overloads real processes in the middle of rounds.

Each `peer` is a process with one averager, on loopback.
"""
