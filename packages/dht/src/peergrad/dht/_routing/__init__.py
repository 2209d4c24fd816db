"""Knows other nodes, and whom to ask next, by Kademlia's table and its iterative lookup.

It belongs to the node's loop, and sends nothing. The folders above report what they hear.
"""
