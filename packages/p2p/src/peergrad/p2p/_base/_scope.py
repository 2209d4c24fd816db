"""Tells from how far away an IP address can be reached."""

from enum import IntEnum
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from peergrad.p2p._base._address import Address

# In NAT64 and in the old compatible form, the last 32 bits are an IPv4 address.
_TRANSLATED = IPv6Network("64:ff9b::/96"), IPv6Network("::/96")


class Scope(IntEnum):
    """Orders the reach of addresses, the nearest first."""

    LOOPBACK = 0
    LINK = 1
    PRIVATE = 2
    GLOBAL = 3


def scope_of(address: Address) -> Scope | None:
    """A host name has none until it is resolved."""
    return None if address.kind.startswith("dns") else _scope_of_ip(address.host)


@lru_cache(4096)
def _scope_of_ip(host: str) -> Scope:
    ip = ip_address(host)
    if isinstance(ip, IPv6Address):
        ip = ip.ipv4_mapped or ip
    if ip.is_loopback:
        return Scope.LOOPBACK
    # A dial to the wildcard reaches this machine, and yet a listener there is open to all.
    if ip.is_link_local or ip.is_unspecified:
        return Scope.LINK
    if isinstance(ip, IPv6Address):
        if any(ip in network for network in _TRANSLATED):
            ip = IPv4Address(ip.packed[-4:])
        elif ip.is_site_local or ip.is_reserved:
            return Scope.PRIVATE
        else:
            ip = ip.sixtofour or ip
    return Scope.GLOBAL if ip.is_global and not ip.is_multicast else Scope.PRIVATE
