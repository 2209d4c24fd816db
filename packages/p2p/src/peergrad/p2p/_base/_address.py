"""Says where a peer can be dialled, in the TCP and relay subset of multiaddr."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Self, TypeAlias

from peergrad.p2p._base._framing import encode_varint, frame, split_varint
from peergrad.p2p._base._peer_id import PeerId
from peergrad.utils import ProtocolError, UsageError, read_text_file, redact

logger = logging.getLogger("peergrad.p2p")

_HOST_CODES = {"ip4": 4, "ip6": 41, "dns": 53, "dns4": 54, "dns6": 55}
_HOST_KINDS = {code: kind for kind, code in _HOST_CODES.items()}
_TCP, _P2P, _CIRCUIT = encode_varint(6), encode_varint(421), encode_varint(290)

_MULTIADDR = re.compile(
    r"/(\w+)/([^/]+)/tcp/([^/]+)"
    r"(?:/(?:p2p|ipfs)/([^/]+)/p2p-circuit)?(?:/(?:p2p|ipfs)/([^/]+))?"
)
# Other libp2p stacks list such addresses beside those that we can dial.
_FOREIGN = {
    r"/dnsaddr/.+": "/dnsaddr is not looked up; give the addresses that its TXT records list",
    r"/ip6zone/.+|\[fe80:[0-9a-f:]+%[\w.-]+\]:.+": "an IPv6 address with a zone does not work",
    r"/(ip|dns)[46]?/[^/]+/((udp|sctp|dccp)/[0-9]+|(tcp/[0-9]+/((p2p|ipfs)/\w+/p2p-circuit/)?)?"
    r"(tls|noise|wss?|https?|webrtc))"
    r"(/.*)?": "only TCP addresses work, with nothing such as WebSocket on top",
    r"/(unix/[^/]+|onion/\w{16}:[0-9]+|onion3/\w{56}:[0-9]+|garlic(32|64)/[^/]+|memory/[0-9]+"
    r"|webrtc)(/.*)?": "only TCP addresses work",
    r"(/(p2p|ipfs)/\w+)?/p2p-circuit(/.*)?": "a circuit must begin with its relay's TCP address",
}
_HOST_AND_PORT = re.compile(r"(?:\[([^]]+)\]|([^:/]+)):([^:/]+)(?:/p2p/([^/]+))?")
_HOST_NAME = re.compile(r"(?=.{1,253}\Z)([\w-]{1,63}\.)*(?!\d+\.?\Z)[\w-]{1,63}\.?", re.ASCII)
# This matches what stands around addresses in a message, a file or a printed list, but not the
# brackets of `[IPV6]:PORT`.
_SEPARATORS = re.compile(
    r"""(?:[\s,;"'`\u2018\u2019\u201c\u201d\ufeff()]|<Address|[<>]"""
    r"|\[(?![\w:.%]+\]:)|\](?!:))+"
)
_FORMS = "write it as HOST:PORT, [IPV6]:PORT or /ip4/IP/tcp/PORT/p2p/PEER_ID"


class _ForeignAddressError(UsageError):
    """The address may be sound, but is of a kind that we cannot dial."""


@dataclass(frozen=True, slots=True, repr=False, kw_only=True)
class Address:
    """Names a host and a TCP port, and perhaps the peer that must answer there.

    `str(address)` is a multiaddr, which `Address.parse` and `initial_peers` take.
    """

    kind: str
    """It is `ip4`, `ip6`, `dns`, `dns4` or `dns6`."""
    host: str
    port: int
    peer_id: PeerId | None = None
    relay: PeerId | None = None
    """If it is set, the host and port are this relay's, which passes the connection on."""
    _is_from_peer: bool = field(default=False, compare=False)
    """It is set if a peer named it, and not the user. An open swarm dials such with care."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "host", _normalize_host(self.kind, self.host))
        if not isinstance(self.port, int) or not 0 <= self.port <= 65535:
            raise UsageError(f"the port must be a number from 0 to 65535, not {self.port!r}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a multiaddr, with or without its peer id, or `host:port`."""
        try:
            return cls._parse(text)
        except UsageError as error:
            raise _bad_address(text, error) from None

    @staticmethod
    def parse_all(addresses: "Addresses") -> tuple["Address", ...]:
        """Reads whatever `initial_peers` takes, files too.

        Since it opens files, do not give it text that a peer has sent.
        """
        return parse_addresses("addresses", addresses, from_files=True)

    @staticmethod
    def group_by_peer(addresses: Iterable["Address"]) -> list[list["Address"]]:
        """An address with no peer id is a group of its own."""
        groups: dict[object, list[Address]] = {}
        for address in addresses:
            groups.setdefault(address.peer_id or address, []).append(address)
        return list(groups.values())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Reads what `bytes(address)` gives. Anything else raises `ProtocolError`."""
        code, rest = split_varint(data)
        if (kind := _HOST_KINDS.get(code)) is None:
            raise ProtocolError(f"multiaddr protocol {code} is not supported")
        try:
            if kind.startswith("dns"):
                size, rest = split_varint(rest)
                host = rest[:size].decode()
            else:
                size = 4 if kind == "ip4" else 16
                host = str(ip_address(rest[:size]))
            transport, rest = rest[size : size + 3], rest[size + 3 :]
            relay, (peer_id, rest) = None, _split_peer_id(rest)
            if rest:
                relay, (peer_id, _) = peer_id, _split_peer_id(rest[len(_CIRCUIT) :])
            port = int.from_bytes(transport[1:])
            address = cls(kind=kind, host=host, port=port, peer_id=peer_id, relay=relay)
        except ValueError:
            raise ProtocolError("the multiaddr is malformed, or not a TCP address") from None
        if bytes(address) != data:
            raise ProtocolError("the multiaddr is malformed, or not a TCP address")
        return address

    @classmethod
    def decode_all(cls, encoded: Iterable[bytes], peer_id: PeerId) -> tuple[Self, ...]:
        """Reads a peer's addresses, and leaves out those that we could not dial, such as QUIC.

        A node in an open swarm does not trust the results; see `AsyncNode.vet_addresses`.
        """
        addresses = []
        for data in encoded:
            with contextlib.suppress(ProtocolError):
                addresses.append(replace(cls.from_bytes(data), peer_id=peer_id, _is_from_peer=True))
        return tuple(filter(is_dialable, addresses))

    @classmethod
    def _parse(cls, text: str) -> Self:
        bare = text.strip().rstrip("/").removeprefix("tcp://")
        for pattern, reason in _FOREIGN.items():
            if re.fullmatch(pattern, bare):
                raise _ForeignAddressError(reason)
        if match := _MULTIADDR.fullmatch(bare):
            kind, host, port, *ids = match.groups()
            relay, peer = (PeerId.parse(each) if each else None for each in ids)
            return cls(kind=kind, host=host, port=_parse_port(port), peer_id=peer, relay=relay)
        if match := _HOST_AND_PORT.fullmatch(bare):
            address = cls._of(match[1] or match[2], _parse_port(match[3]))
            return address.with_peer(PeerId.parse(match[4]) if match[4] else None)
        raise UsageError(f"only TCP addresses work; {_FORMS}" if "/" in bare else _FORMS)

    @classmethod
    def _of(cls, host: str, port: int) -> Self:
        kind = "ip6" if ":" in host else "ip4" if re.fullmatch(r"[\d.]+", host) else "dns"
        return cls(kind=kind, host=host, port=port)

    @property
    def is_loopback(self) -> bool:
        if self.kind.startswith("dns"):
            return self.host.lower().rstrip(".") == "localhost"
        return ip_address(self.host).is_loopback

    def with_peer(self, peer_id: PeerId | None) -> Self:
        """Returns a copy that has this peer id, or none."""
        return replace(self, peer_id=peer_id)

    def __bytes__(self) -> bytes:
        is_name = self.kind.startswith("dns")
        host = frame(self.host.encode()) if is_name else ip_address(self.host).packed
        peer = _P2P + frame(bytes(self.peer_id)) if self.peer_id else b""
        relay = _P2P + frame(bytes(self.relay)) + _CIRCUIT if self.relay else b""
        port = _TCP + self.port.to_bytes(2)
        return encode_varint(_HOST_CODES[self.kind]) + host + port + relay + peer

    def __str__(self) -> str:
        peer = f"/p2p/{self.peer_id}" if self.peer_id else ""
        relay = f"/p2p/{self.relay}/p2p-circuit" if self.relay else ""
        return f"/{self.kind}/{self.host}/tcp/{self.port}{relay}{peer}"

    def __repr__(self) -> str:
        return f"<Address {self}>"


Addresses: TypeAlias = Address | str | os.PathLike[str] | Iterable[Address | str | os.PathLike[str]]
"""This is one address or several. A string may hold several, set apart by commas or spaces.

A node's own options may also name files that list them.
"""


def parse_addresses(
    name: str, given: object, *, dialled: bool = True, from_files: bool = False
) -> tuple[Address, ...]:
    """Reads the argument called `name`. Text that may come from a peer must open no file."""
    single = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    addresses: list[Address] = []
    skipped: list[UsageError] = []
    for item in given if isinstance(given, Iterable) and not single else [given]:
        if isinstance(item, Address):
            # What the user passes as a node's own option is the user's word.
            addresses.append(replace(item, _is_from_peer=False) if from_files else item)
        elif isinstance(item, str):
            addresses += (_parse_text_or_file if from_files else _parse_text)(item, skipped)
        elif isinstance(item, os.PathLike) and from_files:
            addresses += _parse_file(item, skipped)
        else:
            raise UsageError(f"{name} takes addresses or strings, not {type(item).__name__}")
    if skipped and not (addresses and dialled):
        raise skipped[0]
    if skipped:
        text = "%s: skipping %d that this node cannot dial, such as this %s"
        logger.warning(text, name, len(skipped), skipped[0])
    for address in addresses:
        if dialled and not (is_dialable(address) and (address.peer_id or not address.relay)):
            raise UsageError(
                f"{name}: nobody can dial {address}; use one of the listening peer's `addresses`"
            )
    return tuple(dict.fromkeys(addresses))


def socket_address(host: str, port: int) -> Address:
    return Address._of(host.partition("%")[0], port)  # noqa: SLF001


def is_dialable(address: Address) -> bool:
    return address.port != 0 and not is_wildcard(address)


def is_from_peer(address: Address) -> bool:
    """Tells whether a peer named the address, and not the user."""
    return address._is_from_peer  # noqa: SLF001


def direct_only(addresses: Iterable[Address]) -> list[Address]:
    return [address for address in addresses if address.relay is None]


def relay_of(address: Address) -> Address:
    return replace(address, peer_id=address.relay, relay=None)


def is_public(address: Address) -> bool:
    """Tells whether the host is an IP address that the whole internet routes to."""
    return address.kind.startswith("ip") and ip_address(address.host).is_global


def is_wildcard(address: Address) -> bool:
    return address.host in ("0.0.0.0", "::")


def _parse_text(text: str, skipped: list[UsageError]) -> list[Address]:
    addresses = []
    for word in _words(text):
        try:
            addresses.append(Address._parse(word))  # noqa: SLF001
        except _ForeignAddressError as error:
            skipped.append(UsageError(f"bad address {word!r:.200}: {error}"))
        except UsageError as error:
            # A short word may be part of a secret, so all of the text decides what is quoted.
            is_plain = addresses or _MULTIADDR.match(word) or redact(text) == text
            raise _bad_address(word if is_plain else text, error) from None
    return addresses


def _bad_address(text: str, error: UsageError) -> UsageError:
    return UsageError(f"bad address {redact(text)!r:.200}: {_fault(text, error)}")


def _fault(text: str, error: UsageError) -> str:
    """`error` may quote a part of `text`."""
    return str(error) if redact(text) == text else _FORMS


def _words(text: str) -> list[str]:
    return [word for word in _SEPARATORS.split(text) if word]


def _parse_text_or_file(text: str, skipped: list[UsageError]) -> list[Address]:
    try:
        return _parse_text(text, skipped)
    except UsageError:
        if not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110
            if re.search(r":(?!\\)|/(tcp|udp|p2p)/", text):  # It was meant as an address.
                raise
            raise UsageError(
                f"bad address {redact(text)!r:.200}: {_FORMS}; nor is there a file of that name"
            ) from None
    return _parse_file(text, skipped)


def _parse_file(path: str | os.PathLike[str], skipped: list[UsageError]) -> list[Address]:
    addresses: list[Address] = []
    entries = 0
    for line in read_text_file("address file", path).splitlines():
        for word in _words(line.partition("#")[0]):
            entries += 1
            try:
                addresses.append(Address._parse(word))  # noqa: SLF001
            except _ForeignAddressError as error:
                skipped.append(UsageError(f"bad address {word!r:.200} in {path}: {error}"))
            except UsageError as error:
                # It is not quoted, since this may be the secret's file, named by mistake.
                raise UsageError(
                    f"entry {entries} of the address file {path} is a bad address: "
                    f"{_fault(word if addresses else line, error)}"
                ) from None
    if not entries:
        raise UsageError(f"the address file {path} has no address")
    return addresses


def _split_peer_id(data: bytes) -> tuple[PeerId | None, bytes]:
    if not data:
        return None, b""
    size, rest = split_varint(data[len(_P2P) :])
    return PeerId(rest[:size]), rest[size:]


def _normalize_host(kind: str, host: str) -> str:
    if kind not in _HOST_CODES:
        raise UsageError(f"/{kind} is not supported; use one of /{', /'.join(_HOST_CODES)}")
    if kind.startswith("dns"):
        if not _HOST_NAME.fullmatch(host):
            raise UsageError(f"{host!r:.80} is not a host name")
        return host
    try:
        if "%" not in host:
            return str(IPv4Address(host) if kind == "ip4" else IPv6Address(host))
    except ValueError:
        pass
    raise UsageError(f"{host!r:.80} is not an IPv{kind[-1]} address")


def _parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text):
        raise UsageError(f"the port must be a number from 0 to 65535, not {text!r:.20}")
    return int(text)
