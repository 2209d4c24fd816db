"""The table holds what we know of the others. It does no I/O, and a report updates one entry."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeVar

from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError

T = TypeVar("T")


class Attribute(Generic[T]):
    """It is one thing that every peer says about itself, such as its phase and rate, or its load.

    It holds the latest value of each linked peer that has published one.
    """

    def __init__(self, name: str, parse: Callable[[bytes, T | None], T]) -> None:
        """`parse` gets a peer's bytes and its previous value, and may raise `ProtocolError`."""
        self.name = name
        self._parse = parse
        self._values: dict[PeerId, T] = {}
        self.revision = 0
        """It grows with each change, so that a reader can keep what it has worked out."""

    @property
    def values(self) -> Mapping[PeerId, T]:
        return self._values

    def copy(self) -> dict[PeerId, T]:
        """Returns the values as of one moment. Any thread may call it."""
        return self._values.copy()

    def update(self, peer: PeerId, data: bytes) -> None:
        self.assume(peer, self._parse(data, self._values.get(peer)))

    def assume(self, peer: PeerId, value: T) -> None:
        """Takes `value` for the peer's, until the peer says otherwise."""
        self._values[peer] = value
        self.revision += 1

    def forget(self, peer: PeerId) -> None:
        if peer in self._values:
            del self._values[peer]
            self.revision += 1


class PeerTable:
    """Says which peers are listed, which are linked, and what the linked ones have published."""

    def __init__(self, limits: MembershipLimits) -> None:
        self._limits = limits
        self._attributes: dict[str, Attribute[Any]] = {}
        self.listed: frozenset[PeerId] = frozenset()
        """The directory names these, dead or alive."""
        self.linked: dict[PeerId, set[str]] = {}
        """Each has the names of all its attributes, including those that we do not read."""
        self.unreachable: set[PeerId] = set()
        """The network has kept us from these, which may well be alive."""
        self.lost: set[PeerId] = set()
        """Our last link to these went down, or our last attempt at one failed."""
        self.relinking: set[PeerId] = set()
        """We lost these only with their relay, so they are likely to be back in a moment."""
        self.revision = 0
        """It grows whenever `listed` or the keys of `linked` change."""

    def add(self, attribute: Attribute[Any]) -> None:
        assert not self.linked, "what the linked peers have published would be missing"
        assert attribute.name not in self._attributes
        self._attributes[attribute.name] = attribute

    def set_listed(self, peers: Collection[PeerId]) -> None:
        if (listed := frozenset(peers)) != self.listed:
            self.listed = listed
            self.revision += 1
        self.lost &= listed

    def link_up(self, peer: PeerId) -> None:
        assert peer not in self.linked
        self.linked[peer] = set()
        self.unreachable.discard(peer)
        self.lost.discard(peer)
        self.relinking.discard(peer)
        self.revision += 1

    def update(self, peer: PeerId, name: str, value: bytes) -> None:
        """Raises `ProtocolError` if the value is malformed."""
        if name not in (names := self.linked[peer]):
            names.add(name)
            if len(names) > self._limits.max_attributes:
                raise ProtocolError(f"it has more than {self._limits.max_attributes} attributes")
            if len(name) > self._limits.max_attribute_name_characters:
                raise ProtocolError(f"its attribute {name!r:.80} has too long a name")
        if attribute := self._attributes.get(name):
            attribute.update(peer, value)

    def link_down(self, peer: PeerId) -> None:
        del self.linked[peer]
        for attribute in self._attributes.values():
            attribute.forget(peer)
        self.lost.add(peer)
        self.revision += 1

    def link_failed(self, peer: PeerId, *, has_left: bool) -> None:
        self.lost.add(peer)
        (self.unreachable.discard if has_left else self.unreachable.add)(peer)
