"""Turns a bare socket into an encrypted channel with a proven peer, by the Noise XX handshake.

A channel belongs to its node's loop, which also does the encrypting. It touches only its socket:
whom to admit, and which multiplexer follows, are passed in.
"""
