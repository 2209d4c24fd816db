"""The monitor lists the run's peers, and the last few that have gone."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from peergrad.monitor._recording._means import means_by_name
from peergrad.monitor._recording._stages import list_stages
from peergrad.monitor._report import PeerEntry, StageEntry
from peergrad.optim import Bulletin, PeerStatus
from peergrad.p2p import PeerId

MAX_GONE = 32
MAX_VALUES = 32


class ObservedPeers:
    """Keeps each peer's latest status and bulletin."""

    def __init__(self, is_relayed: Callable[[PeerId], bool]) -> None:
        self._is_relayed = is_relayed
        self._present: Mapping[PeerId, PeerStatus] = {}
        self._last_steps: dict[PeerId, int] = {}
        """The peers stand in the order in which they were last present."""
        self._bulletins: dict[PeerId, Bulletin] = {}

    def has_heard_from(self, peer: PeerId) -> bool:
        return peer in self._bulletins

    def name_of(self, peer: PeerId) -> str | None:
        return self._bulletins[peer].name if peer in self._bulletins else None

    def min_peers(self) -> int:
        """Returns the fewest peers among which any that is here would take a step."""
        heard = self._bulletins.keys() & self._present.keys()
        return min((self._bulletins[peer].min_peers for peer in heard), default=1)

    def add(self, bulletin: Bulletin) -> None:
        self._bulletins[bulletin.peer_id] = replace(bulletin, rounds=())
        self._last_steps.setdefault(bulletin.peer_id, 0)

    def update(self, present: Mapping[PeerId, PeerStatus]) -> None:
        self._present = present
        for peer, status in present.items():
            self._last_steps.pop(peer, None)
            self._last_steps[peer] = status.step
        for peer in [each for each in self._last_steps if each not in present][:-MAX_GONE]:
            del self._last_steps[peer]
            self._bulletins.pop(peer, None)

    def mean_values(self) -> dict[str, float]:
        """Returns the means over the peers that are on the run's latest step, the loss first."""
        means = means_by_name(
            self._bulletins[peer].values
            for peer, status in self._present.items()
            if status.activity in ("training", "helping") and peer in self._bulletins
        )
        names = sorted(means, key=lambda name: (name != "loss", name))
        return {name: means[name] for name in names[:MAX_VALUES]}

    def list_peers(self) -> list[PeerEntry]:
        peers = map(self._describe, self._last_steps)
        return sorted(
            peers, key=lambda peer: (peer.activity == "gone", natural_key(peer.name or ""), peer.id)
        )

    def list_stages(self) -> list[StageEntry]:
        heard = (self._bulletins[peer] for peer in self._present if peer in self._bulletins)
        reports = {each.peer_id: each.pipeline for each in heard if each.pipeline}
        return list_stages(reports, self._present)

    def _describe(self, peer: PeerId) -> PeerEntry:
        status, bulletin = self._present.get(peer), self._bulletins.get(peer)
        relayed_links = bulletin.relayed_links if bulletin and status else 0
        return PeerEntry(
            id=str(peer),
            name=self.name_of(peer),
            activity=status.activity if status else "gone",
            step=self._last_steps[peer],
            samples=status.samples if status else 0,
            samples_per_second=status.samples_per_second if status else 0.0,
            contributed_samples=bulletin.contributed_samples if bulletin else 0,
            relayed=bool(status) and (relayed_links > 0 or self._is_relayed(peer)),
            relayed_links=relayed_links,
            values=bulletin.values if bulletin else {},
        )


def natural_key(name: str) -> str:
    """Returns a key under which "peer 2" sorts before "peer 10"."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)
