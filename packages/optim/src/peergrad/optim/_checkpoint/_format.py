"""Defines the stored form of a state. Every format that was ever written must stay readable."""

import re
from dataclasses import replace
from typing import Any, TypeGuard

from peergrad.optim._checkpoint._left_out import all_weights
from peergrad.optim._checkpoint._partial import RANK_KEY, PartialCheckpoint, why_partial
from peergrad.optim._ledger._ledger import Ledger
from peergrad.optim._state._history import DIGEST_BYTES, LINEAGE_BYTES, History
from peergrad.optim._state._names import is_extra_state
from peergrad.optim._state._state import STATE_KEYS, State, are_flags, digest_of, is_state
from peergrad.utils import ProtocolError, UsageError

FORMAT = 7
# These keys came with these formats, and are empty in a checkpoint of an earlier one.
_FIRST_FORMATS = {"extra": 5, "requires_grad": 5, "base": 6, "shared_state": 7, "ledger": 7}
# Formats 1 to 3 have these phrases for the keys of `kinds`.
_KEYS_OF_PHRASES = {
    "the optimizer": "optimizer",
    "the scheduler": "scheduler",
    "the size of each parameter group": "group_sizes",
    "the dtype of the master weights (offload=True)": "master_dtype",
}


def to_checkpoint(
    history: History, state: State, toggled: dict[int, bool], *, shares_moments: bool
) -> dict[str, Any]:
    return {
        **_header(history),
        "state_digest": digest_of(state).hex(),
        "has_own_moments": not shares_moments,
        "requires_grad": toggled,
        **state,
        "base": state.get("base", {}),
    }


def to_partial(
    history: History, state: State, toggled: dict[int, bool], *, rank: int
) -> PartialCheckpoint:
    return PartialCheckpoint(
        {**_header(history), RANK_KEY: rank, "requires_grad": toggled, **state}
    )


def require_checkpoint(checkpoint: object) -> dict[str, Any]:
    """Returns it in its own format, but with the keys that format 2 has."""
    if not isinstance(checkpoint, dict) or "peergrad_format" not in checkpoint:
        raise UsageError(
            "this is not the state_dict() of a peergrad Optimizer; load a plain optimizer's "
            "state into the inner optimizer, before wrapping it"
        )
    if not isinstance(version := checkpoint["peergrad_format"], int):
        raise UsageError(f"the checkpoint is damaged: its format is {version!r:.80}")
    if version == 1:
        checkpoint = checkpoint | {"masters": {}, "strategy": {}}
    elif not 1 < version <= FORMAT:
        raise UsageError(f"the checkpoint has format {version!r}; upgrade peergrad-optim for it")
    if RANK_KEY in checkpoint:
        raise UsageError(why_partial(checkpoint[RANK_KEY]))
    later = _with_later_keys(checkpoint)
    later = later | {"weights": all_weights(later)}
    is_whole = is_state(later) and are_flags(later.get("requires_grad"), later)
    if history_of(checkpoint) is None or not (is_whole and _is_ledger(later["ledger"])):
        raise UsageError("the checkpoint is damaged: parts of it are missing or of the wrong type")
    return checkpoint


def from_checkpoint(given: object, *, shares_moments: bool) -> tuple[History, State, bool]:
    """Returns its history, its state in the present format, and whether it has been edited.

    The weights that it leaves out are on the meta device.
    """
    checkpoint = _with_later_keys(require_checkpoint(given))
    history = history_of(checkpoint)
    assert history is not None
    state: State = {key: checkpoint[key] for key in STATE_KEYS}
    # It covers the keys as they were stored, so it comes first.
    digest = digest_of(state | {"base": checkpoint["base"]})
    state["weights"] = all_weights(checkpoint)
    is_edited = digest.hex() != checkpoint.get("state_digest")
    # Neither an edited state nor one peer's own moments may pass for what others hold.
    if is_edited:
        history = history.branch(digest).with_new_lineage()
    elif shares_moments and checkpoint.get("has_own_moments") is True:
        history = history.branch(digest)
    if checkpoint["peergrad_format"] < 4:
        state["kinds"] = {_KEYS_OF_PHRASES.get(k, k): each for k, each in state["kinds"].items()}
    if checkpoint["peergrad_format"] < 5:  # Extra state that is a tensor was among the weights.
        weights = state["weights"].items()
        state["extra"] = {name: each for name, each in weights if is_extra_state(str(name))}
        state["weights"] = {name: each for name, each in weights if name not in state["extra"]}
    return history, state, is_edited


def history_of(checkpoint: dict[str, Any]) -> History | None:
    """Returns None if it is damaged. A checkpoint of format 1 or 2 begins a lineage."""
    match checkpoint.get("history"):
        case {"step": int(step), "samples": int(samples), "digest": digest} if min(
            step, samples
        ) >= 0 and _is_hex(digest, DIGEST_BYTES):
            history = History(step=step, samples=samples, digest=bytes.fromhex(digest))
        case _:
            return None
    match [checkpoint.get(key, 0) for key in ("empty_rounds", "stage")]:
        case [int(empty_rounds), int(stage)] if min(empty_rounds, stage) >= 0:
            history = replace(history, empty_rounds=empty_rounds, stage=stage)
        case _:
            return None
    if checkpoint["peergrad_format"] < 3 or not step:
        return history.with_new_lineage()
    if not _is_hex(lineage := checkpoint.get("lineage"), LINEAGE_BYTES):
        return None
    return replace(history, lineage=bytes.fromhex(lineage))


def _header(history: History) -> dict[str, Any]:
    return {
        "peergrad_format": FORMAT,
        "history": {
            "step": history.step,
            "samples": history.samples,
            "digest": history.digest.hex(),
        },
        "lineage": history.lineage.hex() or None,
        "empty_rounds": history.empty_rounds,
        "stage": history.stage,
    }


def _with_later_keys(checkpoint: dict[str, Any]) -> dict[str, Any]:
    version = checkpoint["peergrad_format"]
    return checkpoint | {key: {} for key, since in _FIRST_FORMATS.items() if version < since}


def _is_ledger(tree: object) -> bool:
    try:
        Ledger.from_tree(tree)
    except ProtocolError:
        return False
    return True


def _is_hex(text: object, size: int) -> TypeGuard[str]:
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{2}" * size, text) is not None
