"""The all-reduce alone: peers replace a tensor with its weighted mean. Start two, in any terminals:

python examples/all_reduce.py --value 1
python examples/all_reduce.py --value 4 --weight 2 --initial-peers ADDRESS
"""

import argparse

import torch

from peergrad.averaging import Averager
from peergrad.dht import DHT
from peergrad.p2p import add_node_flags, node_options_from

parser = argparse.ArgumentParser(description="Averages a tensor with other peers, once.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--value", type=float, default=1, help="what this peer's tensor is filled with")
parser.add_argument("--weight", type=float, default=1, help="its weight in the mean")
parser.add_argument("--min-peers", type=int, default=2, help="the smallest group to be part of")
parser.add_argument("--codec", default="none", help="how values travel, such as fp16 or int8")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()

tensor = torch.full((1000, 1000), arguments.value, dtype=torch.float32)

with (
    DHT(arguments.initial_peers, **node_options_from(arguments)) as dht,
    Averager(dht, "example", min_peers=arguments.min_peers, codec=arguments.codec) as averager,
):
    print(f"Join through {dht.addresses[0]}")
    # In place. If it raises, the tensor is as it was.
    result = averager.average([tensor], weight=arguments.weight, metadata=arguments.value)

print(f"Round {result.id}: the mean is {tensor.mean():g}, after {result.bytes_sent:,} bytes sent")
for peer, weight in result.weights.items():
    print(f"  {peer} gave {result.metadata[peer]:g} with a weight of {weight:g}")
