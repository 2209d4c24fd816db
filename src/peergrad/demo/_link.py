"""One stream joins a hosting demo and each guest. Training does not depend on it.

The host sends `DemoConfig`, the guest `GuestReady` and the host `BeginTraining`. Each sends
`DemoFinished` at its end.
"""

from typing import TypeVar

from peergrad.demo._messages import Message, decode, encode
from peergrad.p2p import Stream
from peergrad.utils import ProtocolError

PROTOCOL = "/peergrad/demo/1"
# For the other side to finish, which may still be loading the state.
LINGER_SECONDS = 120.0

M = TypeVar("M", bound=Message)


async def send(stream: Stream, message: Message) -> None:
    await stream.write_message(encode(message).encode())


async def receive(stream: Stream, kind: type[M]) -> M:
    data = await stream.read_message()
    try:
        if isinstance(message := decode(data), kind):
            return message
    except (ValueError, LookupError, TypeError):
        pass
    raise ProtocolError("the two demos do not understand each other; install the same version")
