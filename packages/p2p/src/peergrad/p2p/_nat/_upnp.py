"""Speaks to a UPnP internet gateway through async-upnp-client. All failures are `NetworkError`."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import IPv4Address
from typing import Any, Self
from urllib.parse import urlsplit

from async_upnp_client.aiohttp import AiohttpRequester
from async_upnp_client.client import UpnpService
from async_upnp_client.client_factory import UpnpFactory
from async_upnp_client.exceptions import UpnpActionError
from async_upnp_client.search import SsdpSearchListener
from async_upnp_client.utils import CaseInsensitiveDict, get_local_ip

from peergrad.p2p._base._address import Address
from peergrad.p2p._nat._limits import NatLimits
from peergrad.utils import NetworkError

# Later versions answer a search for the first.
_DEVICE = "urn:schemas-upnp-org:device:InternetGatewayDevice:1"
_CONNECTIONS = "WANIPConnection", "WANPPPConnection"
_PORT_IS_TAKEN = 718


class Gateway:
    """It stands for the service of a router that forwards ports."""

    def __init__(self, service: UpnpService, our_host: str) -> None:
        self._service = service
        self.our_host = our_host

    @classmethod
    async def find(cls, limits: NatLimits) -> Self:
        with _as_network_errors():
            location = await _search(limits.router_search_seconds)
            requester = AiohttpRequester(timeout=limits.router_request_seconds)
            device = await UpnpFactory(requester, non_strict=True).async_create_device(location)
            for service in device.all_services:
                # A router may list an idle kind of connection before the one that it uses.
                if any(f":{kind}:" in service.service_type for kind in _CONNECTIONS):
                    status = await service.action("GetStatusInfo").async_call()
                    if status["NewConnectionStatus"] == "Connected":
                        return cls(service, get_local_ip(location))
        raise NetworkError("the router has no connection on which it forwards ports")

    async def add(self, ports: Sequence[int], target: Address, seconds: int) -> int:
        """Forwards the first of `ports` that is free or ours already, and returns it."""
        with _as_network_errors():
            for port in ports:
                try:
                    await self._call(
                        "AddPortMapping",
                        **_name_of(port),
                        NewInternalPort=target.port,
                        NewInternalClient=target.host,
                        NewEnabled=True,
                        NewPortMappingDescription="peergrad",
                        NewLeaseDuration=seconds,
                    )
                except UpnpActionError as error:
                    if error.error_code != _PORT_IS_TAKEN:
                        raise
                else:
                    return port
        raise NetworkError("the router has given each port that we asked for to another machine")

    async def delete(self, port: int) -> None:
        with _as_network_errors():
            await self._call("DeletePortMapping", **_name_of(port))

    async def external_host(self) -> str:
        with _as_network_errors():
            answer = await self._call("GetExternalIPAddress")
            return str(IPv4Address(answer["NewExternalIPAddress"]))

    async def _call(self, action: str, **arguments: Any) -> Mapping[str, Any]:
        return await self._service.action(action).async_call(**arguments)


async def _search(seconds: int) -> str:
    """Returns the URL of the first gateway's description."""
    found: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def note(answer: CaseInsensitiveDict) -> None:
        location = answer.get("location", "")
        # A device may send us only to itself.
        is_own = urlsplit(location).hostname == answer.get("_host")
        if is_own and "InternetGatewayDevice" in answer.get("st", "") and not found.done():
            found.set_result(location)

    listener = SsdpSearchListener(callback=note, search_target=_DEVICE, timeout=1)
    try:
        await listener.async_start()
        for _ in range(seconds):  # A search is one datagram, which may be lost.
            listener.async_search()
            await asyncio.wait([found], timeout=1)
            if found.done():
                return found.result()
    finally:
        listener.async_stop()
    raise NetworkError("no router answers; UPnP may be switched off in its settings")


def _name_of(port: int) -> dict[str, Any]:
    return {"NewRemoteHost": "", "NewExternalPort": port, "NewProtocol": "TCP"}


@contextlib.contextmanager
def _as_network_errors() -> Iterator[None]:
    """A router's answers may be malformed in any way, and none of that may stop the node."""
    try:
        yield
    except NetworkError:
        raise
    except Exception as error:
        cause = error.error_desc if isinstance(error, UpnpActionError) else None
        raise NetworkError(f"the router failed: {cause or repr(error):.200}") from None
