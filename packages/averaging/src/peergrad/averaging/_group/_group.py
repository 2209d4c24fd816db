"""A group is what matchmaking yields, and what the all-reduce and the commit take."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from peergrad.p2p import Address, PeerId
from peergrad.utils import ProtocolError, UsageError, deserialize, require_name, require_number

MAX_GROUP_SIZE = 256
# It has room for a bit for each of 100,000 tensors, and more than as much again.
MAX_METADATA_BYTES = 32 * 2**10
# It bounds the text that says why a peer was excluded or refused, or a round aborted.
MAX_REASON_CHARACTERS = 500
# It is for one member. With their metadata, the largest group's still fit in an invitation.
MAX_ADDRESSES_BYTES = 8 * 2**10

_MAPPINGS = ("weights", "shares", "metadata", "addresses", "excluded")


@dataclass(frozen=True, kw_only=True)
class Group:
    """Names the members of one round. To make one yourself, give every member the same arguments.

    `id` must be new for each round. `weights` and `shares` are equal if they are left out.
    `addresses` are needed for members that the averager's DHT or `FixedPeers` does not list.
    """

    id: str
    members: Sequence[PeerId]
    """The first leads the commit, and the others succeed it in order."""
    weights: Mapping[PeerId, float] = field(default_factory=dict)
    shares: Mapping[PeerId, float] = field(default_factory=dict)
    """These are the relative sizes of the shards that the members reduce."""
    metadata: Mapping[PeerId, Any] = field(default_factory=dict)
    """This passes into the result, and so does `excluded`."""
    addresses: Mapping[PeerId, tuple[Address, ...]] = field(default_factory=dict)
    excluded: Mapping[PeerId, str] = field(default_factory=dict)
    topic: str | None = None
    """The members meet again under it if the round aborts. By default nobody else does."""

    def __post_init__(self) -> None:
        for name in _MAPPINGS:
            if not isinstance(given := getattr(self, name), Mapping):
                raise UsageError(f"{name} must be a dict by peer id, not {type(given).__name__}")
        require_name("a group's id", self.id)
        if not isinstance(self.topic, str | None):
            raise UsageError(f"a group's topic must be text or None, not {self.topic!r:.80}")
        if not isinstance(self.members, Iterable):
            raise UsageError(f"members must be a list of PeerId, not {self.members!r:.80}")
        object.__setattr__(self, "members", tuple(self.members))
        if wrong := [each for each in self.members if not isinstance(each, PeerId)]:
            raise UsageError(f"a member must be a PeerId, not {wrong[0]!r:.80}")
        if not 0 < len(self.members) <= MAX_GROUP_SIZE:
            raise UsageError(f"a group has 1 to {MAX_GROUP_SIZE} members, not {len(self.members)}")
        if len(set(self.members)) < len(self.members):
            twice = next(each for each in self.members if self.members.count(each) > 1)
            raise UsageError(f"{twice} is listed twice in the group")
        for name in "weight", "share":
            given = getattr(self, f"{name}s") or dict.fromkeys(self.members, 1)
            numbers = {
                member: require_number(
                    f"the {name} of {member}", given.get(member), allow_zero=True
                )
                for member in self.members
            }
            object.__setattr__(self, f"{name}s", numbers)
        if not 0 < sum(self.shares.values()) < math.inf:
            raise UsageError("some member of a group must have a share")
        for name in _MAPPINGS:
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))


@dataclass(frozen=True)
class Formation:
    """Holds what matchmaking knows of a group beyond that. One that was made by hand has none."""

    search_ids: Mapping[PeerId, int] = field(default_factory=dict)
    """These searches brought the members together."""
    probed: PeerId | None = None
    """The others send to this member first, so that it can measure its link."""


def parse_metadata(data: bytes) -> Any:
    try:
        return deserialize(data, max_bytes=MAX_METADATA_BYTES)
    except ProtocolError as error:
        raise ProtocolError(f"bad metadata: {error}") from None


def encode_addresses(addresses: Iterable[Address]) -> list[bytes]:
    return list(map(_encode_address, addresses))


def check_addresses(encoded: Sequence[bytes]) -> None:
    if (size := len(encoded) + sum(map(len, encoded))) > MAX_ADDRESSES_BYTES:
        raise ProtocolError(
            f"its addresses take {size:,} bytes, and the limit is {MAX_ADDRESSES_BYTES:,}"
        )


def decode_addresses(encoded: Sequence[bytes], peer: PeerId) -> tuple[Address, ...]:
    check_addresses(encoded)  # That also bounds the cache.
    return _decode_addresses(tuple(encoded), peer)


# Every offer and invitation repeats the same addresses, which are a tenth of a small round's work.
_decode_addresses = lru_cache(2 * MAX_GROUP_SIZE)(Address.decode_all)


@lru_cache
def _encode_address(address: Address) -> bytes:
    return bytes(address.with_peer(None))
