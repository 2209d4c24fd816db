"""Defines services: a class of annotated methods is both the server and its stub's type."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, Self, TypeVar, cast
from urllib.parse import quote

from peergrad.p2p._base._multistream import require_protocol
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.p2p._rpc._client import RemoteMethod, StreamOpener
from peergrad.p2p._rpc._method import Method
from peergrad.p2p._rpc._server import RpcLimits, answer_call, current_caller
from peergrad.utils import AsyncResource, UsageError, require_name, require_number

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_TIMEOUT_SECONDS = 60.0
_MARK = "_peergrad_rpc"


def rpc(method: F) -> F:
    """Marks a method of a `Service` as callable by other peers."""
    setattr(method, _MARK, True)
    return method


class Service:
    """Derive from it to define a set of remote methods.

        class Greeter(Service, protocol="/example/greeter/1"):
            @rpc
            async def greet(self, request: StringValue) -> StringValue:
                return StringValue(value=f"hello, {request.value} at {self.caller}")

        server.serve(Greeter())
        reply = await Greeter.stub(client, server.peer_id).greet(StringValue(value="you"))

    The request and the result are each a protobuf message, or an `AsyncIterator` of them. A
    subclass inherits the protocol id and the methods, and may override or add to them.
    """

    _rpc_protocol: ClassVar[str | None] = None
    _rpc_methods: ClassVar[Mapping[str, Method]] = {}

    def __init_subclass__(cls, *, protocol: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if protocol is not None:
            cls._rpc_protocol = require_protocol(protocol)
        cls._rpc_methods = {
            name: Method.of(name, member)
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if getattr(member, _MARK, False)
        }
        if taken := {"caller", "stub"} & cls._rpc_methods.keys():
            raise UsageError(f"a remote method cannot be named {taken.pop()!r}")

    @property
    def caller(self) -> PeerId:
        """Inside a remote method, this is the calling peer, as the handshake proved it."""
        if (caller := current_caller.get(None)) is None:
            raise UsageError("`caller` is known only while a remote call is being handled")
        return caller

    @classmethod
    def stub(
        cls,
        node: StreamOpener,
        peer_id: PeerId,
        *,
        namespace: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
    ) -> Self:
        """Returns an object with this class's remote methods, which calls them on `peer_id`.

        Each call, with all its messages, has `timeout` seconds. A call that is cancelled, times
        out or has its replies closed early cancels the handler too.
        """
        if not isinstance(node, AsyncResource):
            raise UsageError(f"a stub needs an AsyncNode, not {node!r:.80}; a Node has it as .core")
        if timeout is not None:
            timeout = require_number("timeout", timeout)
        protocol = protocol_id(cls, namespace)
        methods = {
            name: RemoteMethod(node, peer_id, protocol, method, timeout).as_function()
            for name, method in cls._rpc_methods.items()
        }
        return cast(Self, SimpleNamespace(**methods))


def handler_for(service: Service, limits: RpcLimits) -> Callable[[YamuxStream], Awaitable[None]]:
    """Returns what answers one call of `service` on a stream."""
    return partial(answer_call, service, service._rpc_methods, limits)  # noqa: SLF001


def protocol_id(service: type[Service], namespace: str | None) -> str:
    if not issubclass(service, Service):
        raise UsageError(f"expected an instance of a Service, not of {service.__name__}")
    if (protocol := service._rpc_protocol) is None:  # noqa: SLF001
        raise UsageError(
            f"{service.__name__} has no protocol id; declare it as "
            f'`class {service.__name__}(Service, protocol="/name/1")`'
        )
    if namespace is None:
        return protocol
    return f"{protocol}/{quote(require_name('namespace', namespace), safe='')}"
