"""Checks a strategy's settings, beyond what `peergrad.utils` does."""

from peergrad.optim._arguments import require_flag

__all__ = ["normalize", "require_flag"]


def normalize(frozen: object, **fields: object) -> None:
    """Sets a frozen dataclass's fields to their checked forms, so that equal settings are equal."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
