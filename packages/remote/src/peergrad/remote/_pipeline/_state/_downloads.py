"""Downloads from the holders of a stage, for only as long as one of them is linked."""

from collections.abc import Sequence
from typing import Any

import torch

from peergrad.averaging import AsyncStateTransfer, NoStateError
from peergrad.p2p import PeerId
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rules._record import RoundRecord
from peergrad.remote._pipeline._state._donor import StageRequest
from peergrad.utils import ProtocolError, race


class StageDownloads:
    """Each call raises `NoStateError` if no donor delivers."""

    def __init__(self, transfer: AsyncStateTransfer, roster: Roster) -> None:
        self._transfer, self._roster = transfer, roster

    async def fetch(
        self,
        donors: Sequence[PeerId],
        kind: StageRequest,
        stage: int,
        key: bytes = b"",
        reuse: Sequence[torch.Tensor | None] = (),
    ) -> Any:
        done = total = 0

        def note_progress(here: int, whole: int) -> None:
            nonlocal done, total
            done, total = here, whole

        def describe() -> str:
            return f"it has {done / 1e6:,.0f} of {total / 1e6:,.0f} MB of stage {stage}"

        download = self._transfer.download(
            donors, request=[kind.value, stage, key], reuse=reuse, on_progress=note_progress
        )
        roster = self._roster
        all_gone = roster.wait_until(lambda: roster.statuses.keys().isdisjoint(donors), describe)
        if (downloaded := await race(download, all_gone)) is None:
            raise NoStateError(f"the holders of stage {stage} have gone")
        return downloaded.state


def split_record(tree: object, key: str) -> tuple[Any, RoundRecord]:
    """Returns what a donor has sent under `key`, and the record that it belongs to."""
    if not (isinstance(tree, dict) and key in tree):
        raise ProtocolError(f"a donor's {key} is malformed")
    return tree[key], RoundRecord.from_tree(tree.get("record"))
