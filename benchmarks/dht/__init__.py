"""These benchmarks measure the DHT.

`speed` compares it with hivemind's, with one `peer` process for each node. `churn` runs a large
swarm on the simulated network. Neither needs torch for peergrad's nodes.
"""
