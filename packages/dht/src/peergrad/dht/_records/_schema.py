"""Checks values against a pydantic schema."""

from typing import Any

from peergrad.dht._records._keys import Key, decode_key, encode_key
from peergrad.dht._records._validation import Candidate
from peergrad.utils import UsageError


class SchemaValidator:
    """Requires that the values under `key` fit `schema`, with no coercion.

    It also covers the tuple keys that start with `key`, and lets all others pass. It needs
    `pip install 'peergrad-dht[schema]'`.

    Args:
        schema: A pydantic 2 model, or a type such as `list[int]`. Values are plain data, so a
            field that needs an instance, such as an enum or a dataclass, never fits; use `Literal`
            and models for those.
        subkeys: The type of the subkeys. With it, the key takes no plain value.
        owned: Whether to refuse records that have no owner.
    """

    def __init__(self, key: Key, schema: Any, *, subkeys: Any = None, owned: bool = False) -> None:
        self._prefix = _as_tuple(decode_key(encode_key(key)))
        self._values = _Checker("value", schema)
        self._subkeys = None if subkeys is None else _Checker("subkey", subkeys)
        self._owned = owned

    def __call__(self, candidate: Candidate) -> None:
        if _as_tuple(candidate.key)[: len(self._prefix)] != self._prefix:
            return
        if self._owned and candidate.owner is None:
            raise ValueError("records under this key must be stored with owned=True")
        if self._subkeys is not None:
            if candidate.subkey is None:
                raise ValueError("records under this key need a subkey")
            self._subkeys.check(candidate.subkey)
        self._values.check(candidate.value)


class _Checker:
    """Validates a value or a subkey strictly, and words what does not fit."""

    def __init__(self, name: str, schema: Any) -> None:
        try:
            from pydantic import PydanticUserError, TypeAdapter, ValidationError
        except ImportError:
            raise UsageError(
                "SchemaValidator needs pydantic 2; pip install 'peergrad-dht[schema]'"
            ) from None
        try:
            self._adapter = TypeAdapter(schema)
        except (PydanticUserError, NameError) as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"pydantic cannot check {schema!r:.80}: {cause}") from None
        self._name = name
        self._misfit = ValidationError

    def check(self, value: object) -> None:
        try:
            self._adapter.validate_python(value, strict=True)
        except self._misfit as error:
            faults = (
                f"{'.'.join(map(str, (self._name, *each['loc'])))}: {each['msg']}"
                for each in error.errors()
            )
            raise ValueError("; ".join(faults)) from None


def _as_tuple(key: Key) -> tuple[Key, ...]:
    return key if isinstance(key, tuple) else (key,)
