"""Being reached from behind NAT: AutoNAT, circuit relay v2 and DCUtR, as libp2p specifies them."""
