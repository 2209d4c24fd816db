"""Moves ordered bytes between two hosts, through the `Network` seam and a socket over it.

A socket belongs to its node's loop. This is the only folder that touches the operating system's
sockets, and it knows nothing of what the bytes mean. A new transport implements `Network`.
"""
