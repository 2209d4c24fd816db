"""An averager's arguments are checked once, when it is made."""

from dataclasses import dataclass
from typing import Any, Self, TypedDict

from peergrad.averaging._averager._limits import AveragerLimits
from peergrad.averaging._codecs._buckets import Choices, CodecArgument, check_choices
from peergrad.averaging._group._group import MAX_GROUP_SIZE
from peergrad.utils import UsageError, require_int, require_number


class AveragerOptions(TypedDict, total=False):
    """These are the keywords of both averagers."""

    codec: CodecArgument
    min_peers: int
    group_size: int | None
    bandwidth: float | None
    clip: float | None
    limits: AveragerLimits | None


@dataclass(frozen=True)
class AveragerConfig:
    """Holds the checked arguments of an averager."""

    codec: Choices
    min_peers: int
    group_size: int | None
    bandwidth: float | None
    clip: float | None
    limits: AveragerLimits

    @classmethod
    def of(
        cls,
        *,
        codec: CodecArgument = "none",
        min_peers: int = 2,
        group_size: int | None = None,
        bandwidth: float | None = None,
        clip: float | None = None,
        limits: AveragerLimits | None = None,
    ) -> Self:
        min_peers = require_int("min_peers", min_peers, minimum=1, maximum=MAX_GROUP_SIZE)
        if group_size is not None:
            group_size = require_int(
                "group_size", group_size, minimum=min_peers, maximum=MAX_GROUP_SIZE
            )
        if bandwidth is not None:
            bandwidth = require_number("bandwidth", bandwidth, allow_zero=True)
        if clip is not None and (clip := require_number("clip", clip)) < 1:
            raise UsageError(f"clip is a multiple of the median norm, so at least 1, not {clip!r}")
        limits = limits or AveragerLimits()
        return cls(check_choices(codec), min_peers, group_size, bandwidth, clip, limits)

    @property
    def shared(self) -> dict[str, Any]:
        """All the members of a group must agree on these, besides what the all-reduce needs."""
        return {"group_size": self.group_size}
