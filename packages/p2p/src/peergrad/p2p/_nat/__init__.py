"""Makes a node reachable from behind NAT, by libp2p's AutoNAT, circuit relay v2 and DCUtR.

The `ReachabilityProbe` asks peers to dial back. If none can, `Reservations` holds places at relays,
and the `HolePuncher` tries to replace each relayed connection. `NatTraversal` wires them to a node.
Everything here belongs to the node's loop, and may dial and retire connections.
"""
