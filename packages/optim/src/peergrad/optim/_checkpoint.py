"""The stored form of a training state. Every format that was ever written must stay readable."""

import re
from typing import Any

from peergrad.optim._history import DIGEST_BYTES, History
from peergrad.optim._replica import State, is_state
from peergrad.utils import UsageError

FORMAT = 1


def to_checkpoint(history: History, state: State) -> dict[str, Any]:
    described = {"step": history.step, "samples": history.samples, "digest": history.digest.hex()}
    return {"peergrad_format": FORMAT, "history": described, **state}


def from_checkpoint(checkpoint: object) -> tuple[History, State]:
    if not isinstance(checkpoint, dict) or "peergrad_format" not in checkpoint:
        raise UsageError(
            "this is not the state_dict() of a peergrad Optimizer; load a plain optimizer's "
            "state into the inner optimizer, before wrapping it"
        )
    if (version := checkpoint["peergrad_format"]) != FORMAT:
        raise UsageError(
            f"the checkpoint has format {version!r}; upgrade peergrad-optim to read it"
        )
    match checkpoint.get("history"):
        case {"step": int(step), "samples": int(samples), "digest": str(digest)} if (
            is_state(checkpoint)
            and min(step, samples) >= 0
            and re.fullmatch(f"[0-9a-f]{{{2 * DIGEST_BYTES}}}", digest)
        ):
            return History(step=step, samples=samples, digest=bytes.fromhex(digest)), checkpoint
    raise UsageError("the checkpoint is damaged: parts of it are missing or of the wrong type")
