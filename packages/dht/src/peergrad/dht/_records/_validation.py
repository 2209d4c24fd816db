"""Applies users' own checks to records."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import Key, decode_key, decode_subkey
from peergrad.p2p import PeerId
from peergrad.utils import UsageError, deserialize, require_plain_function

MAX_REASON_CHARACTERS = 500


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """Describes a record that is about to be stored or read."""

    key: Key
    subkey: Key | None
    value: Any
    owner: PeerId | None
    """Its signature has been checked."""


Validator: TypeAlias = Callable[[Candidate], bool | None]
"""It refuses a record by returning False, or by raising an exception that gives the reason."""


class Validators:
    """A record must pass them all."""

    def __init__(self, validators: Validator | Iterable[Validator]) -> None:
        self._validators: list[Validator] = []
        for validator in validators if isinstance(validators, Iterable) else [validators]:
            self.add(validator)

    def add(self, validator: Validator) -> None:
        if not callable(validator) or isinstance(validator, type):
            raise UsageError(
                f"a validator must be a function of a Candidate, not {validator!r:.80}"
            )
        require_plain_function("a validator", validator)
        self._validators.append(validator)

    def objection_to(self, key: bytes, entry: Entry) -> str | None:
        """Returns why the entry is invalid, if it is. A withdrawal never is."""
        return self.objection(key, entry.subkey, entry.value, entry.owner)

    def objection(
        self, key: bytes, subkey: bytes, value: bytes, owner: PeerId | None
    ) -> str | None:
        if not self._validators or not value:
            return None
        candidate = Candidate(
            key=decode_key(key), subkey=decode_subkey(subkey), value=deserialize(value), owner=owner
        )
        for validator in self._validators:
            name = getattr(validator, "__name__", type(validator).__name__)
            try:
                if (verdict := validator(candidate)) is not None and not verdict:
                    return f"the validator {name} returned {verdict!r:.20}"
            except Exception as error:  # A value of an unforeseen type can raise anything.
                reason = f"{name}: {type(error).__name__}: {error}"
                reason = str(error) if isinstance(error, ValueError) and str(error) else reason
                return reason[:MAX_REASON_CHARACTERS].encode(errors="replace").decode()
        return None
