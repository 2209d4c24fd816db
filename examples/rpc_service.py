"""A typed RPC service: one class is both the server and the type of its stubs.

    python examples/rpc_service.py

It needs only peergrad-p2p. Messages are any protobuf classes; these come with protobuf.
"""

import asyncio
from collections.abc import AsyncIterator

from google.protobuf.wrappers_pb2 import Int64Value, StringValue

from peergrad.p2p import AsyncNode, PeerId, RemoteError, Service, rpc


class Shards(Service, protocol="/example/shards/1"):
    """Hands out each shard of a data set once."""

    def __init__(self, count: int) -> None:
        self._free = [f"shard-{number}" for number in range(count)]
        self.holders: dict[str, PeerId] = {}

    @rpc
    async def take(self, count: Int64Value) -> AsyncIterator[StringValue]:
        if count.value > len(self._free):
            raise ValueError(f"only {len(self._free)} left")
        taken, self._free = self._free[: count.value], self._free[count.value :]
        for shard in taken:
            self.holders[shard] = self.caller  # As the handshake proved it.
            yield StringValue(value=shard)

    @rpc
    async def holder(self, shard: StringValue) -> StringValue:
        return StringValue(value=str(self.holders[shard.value]))


async def main() -> None:
    async with AsyncNode() as server, AsyncNode(server.addresses) as client:
        server.serve(Shards(3))
        shards = Shards.stub(client, server.peer_id, timeout=10)

        print("took:", [shard.value async for shard in shards.take(Int64Value(value=2))])
        holder = await shards.holder(StringValue(value="shard-0"))
        print("the client holds shard-0:", PeerId.parse(holder.value) == client.peer_id)
        try:
            await anext(shards.take(Int64Value(value=2)))
        except RemoteError as error:
            print("refused:", error)


if __name__ == "__main__":
    asyncio.run(main())
