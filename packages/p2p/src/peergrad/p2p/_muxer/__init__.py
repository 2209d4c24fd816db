"""Carries many flow-controlled streams over one encrypted channel, by yamux.

A `YamuxSession` decodes frames and hands each to its stream or to the `Pinger`. All of them send
through the session's `FrameWriter`. Everything here belongs to the node's loop, and touches only
the channel and its socket: it knows nothing of admission, NAT or other connections.
"""
