"""Reads the shape of a remote method from its annotations."""

import inspect
from collections import abc
from dataclasses import dataclass
from typing import Any, Self, get_args, get_origin, get_type_hints

from google.protobuf.message import Message

from peergrad.p2p._muxer._stream import DEFAULT_MAX_MESSAGE_BYTES
from peergrad.utils import UsageError

MAX_MESSAGE_BYTES = DEFAULT_MAX_MESSAGE_BYTES
# Each message from the server starts with one of these.
REPLY, FAILURE = b"\x00", b"\x01"

_STREAM_TYPES = (abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)


@dataclass(frozen=True)
class Method:
    """Says which messages a remote method takes and gives, and whether one or a stream of them."""

    name: str
    request_type: type[Message]
    streams_requests: bool
    reply_type: type[Message]
    streams_replies: bool

    @classmethod
    def of(cls, name: str, function: abc.Callable[..., Any]) -> Self:
        label = function.__qualname__
        parameters = list(inspect.signature(function).parameters)
        if len(parameters) != 2:
            raise UsageError(f"{label} must take self and one request, and nothing else")
        try:
            hints = get_type_hints(function)
        except NameError as error:
            raise UsageError(f"cannot resolve the annotations of {label}: {error}") from None
        request = _message_type(hints.get(parameters[1]), f"the request of {label}")
        reply = _message_type(hints.get("return"), f"the result of {label}")
        if reply[1] and not inspect.isasyncgenfunction(function):
            raise UsageError(f"{label} streams its replies, so it must be `async def` and yield")
        if not reply[1] and not inspect.iscoroutinefunction(function):
            raise UsageError(f"{label} has one reply, so it must be `async def` and return it")
        return cls(name, *request, *reply)

    def encode(self, message: object, kind: type[Message]) -> bytes:
        if not isinstance(message, kind):
            raise UsageError(f"{self.name} needs a {kind.__name__}, not {type(message).__name__}")
        data = message.SerializeToString()
        if len(data) > MAX_MESSAGE_BYTES:
            raise UsageError(
                f"a message of {self.name} takes {len(data):,} bytes, and the limit is "
                f"{MAX_MESSAGE_BYTES:,}; send it in parts, or over a raw stream"
            )
        return data


def _message_type(annotation: object, label: str) -> tuple[type[Message], bool]:
    streams = get_origin(annotation) in _STREAM_TYPES and bool(get_args(annotation))
    kind = get_args(annotation)[0] if streams else annotation
    if not (isinstance(kind, type) and issubclass(kind, Message)):
        raise UsageError(
            f"annotate {label} with a protobuf message class, or an AsyncIterator of one"
        )
    return kind, streams
