"""Being reached from behind NAT: AutoNAT, circuit relay v2 and DCUtR, as libp2p specifies them.

The `ReachabilityProbe` asks peers to dial back. If none can, `Reservations` holds places at relays,
and the `HolePuncher` tries to replace each relayed connection. `NatTraversal` wires them to a node.
Everything here belongs to the node's loop, and may dial and retire connections.
"""
