"""Decides whom a node talks to, by secrets, rules and tokens, and by a policy for addresses.

The `ConnectionGater` decides during the handshake, and the `AdmissionEnforcer` keeps to that while
the session lasts. Both belong to the node's loop. Rules and tokens are the user's, and any thread
may change them. Nothing here dials or keeps connections.
"""
