"""Ordered bytes between two hosts: the `Network` seam, its TCP side, and the socket over either.

A socket belongs to its node's loop. This is the only folder that touches the operating system's
sockets, and it knows nothing of what the bytes mean. A new transport implements `Network`.
"""
