import sys

import pytest
from pydantic import BaseModel, Field

from peergrad.dht import AsyncDHT, Candidate, InvalidRecordError, SchemaValidator
from peergrad.utils import UsageError


def is_positive(record):
    return record.value > 0


def is_even(record):
    if record.value % 2:
        raise ValueError("odd numbers are not wanted")


@pytest.mark.parametrize(
    ("value", "cause"),
    [(-2, "is_positive returned False"), (3, "odd numbers"), ("x", "is_positive: TypeError")],
)
async def test_a_record_must_pass_every_validator_here_and_on_the_replicas(tables, value, cause):
    strict = await tables.join(validators=[is_positive, is_even])
    lax = await tables.join(strict)
    assert await lax.store("key", 2)
    for writer in strict, lax:
        with pytest.raises(InvalidRecordError, match=f"store 'key': .*{cause}"):
            await writer.store("key", value)
    assert [(await dht.get("key")).value for dht in (strict, lax)] == [2, 2]
    assert await lax.withdraw("key")
    assert await strict.get("key") is None


async def test_a_reader_skips_what_lax_replicas_took_and_can_overwrite_it(tables):
    lax, _ = await tables.swarm(2)
    strict = await tables.join(lax, listen=(), validators=is_positive)
    for _ in range(3):
        await lax.store("key", -1)
    await lax.store("key", -1, subkey="bad", owned=True)
    await lax.store("key", 1, subkey="good")
    assert await strict.get("key") is None
    assert list(await strict.get_subkeys("key")) == ["good"]
    assert await strict.store("key", 1)
    assert (await lax.get("key")).value == 1


async def test_a_write_that_only_some_replicas_accept_is_logged(tables, caplog):
    lax, _ = await tables.swarm(2)
    await tables.join(lax, validators=is_positive)
    assert await lax.store("key", -1)
    assert "some replicas would not store 'key'" in caplog.text


async def test_a_validator_sees_the_whole_record_and_can_be_added_later(tables):
    dht, seen = await tables.join(), []
    await dht.store(("a", 1), [0], subkey=0, owned=True)
    assert await dht.get_subkeys(("a", 1), max_age=100)
    dht.add_validator(lambda record: seen.append(record) or False)
    assert await dht.get_subkeys(("a", 1), max_age=100) == {}
    assert seen == [Candidate(key=("a", 1), subkey=0, value=[0], owner=dht.peer_id)]


async def not_plain(record):
    pass


@pytest.mark.parametrize("validator", ["text", SchemaValidator, not_plain, None])
def test_what_is_no_validator_is_refused(validator):
    with pytest.raises(UsageError, match="a validator must be"):
        AsyncDHT(validators=validator)


class Device(BaseModel):
    name: str = Field(pattern="^cuda")


class Progress(BaseModel):
    step: int = Field(ge=0)
    loss: float
    devices: list[Device]


GOOD = {"step": 1, "loss": 2, "devices": [{"name": "cuda:0"}]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"value": GOOD | {"step": "1"}}, "value.step: Input should be a valid integer"),
        ({"value": GOOD | {"step": -1}}, "value.step: .*greater than or equal to 0"),
        ({"value": GOOD | {"devices": [{"name": "cpu"}]}}, "value.devices.0.name"),
        ({"value": None, "key": ("progress", "run")}, "value: Input should be"),
        ({"subkey": "text"}, "subkey: Input should be a valid bytes"),
        ({"subkey": None}, "need a subkey"),
        ({"owned": False}, "owned=True"),
    ],
)
async def test_a_schema_takes_only_what_fits_it_exactly(tables, change, cause):
    schemas = [
        SchemaValidator("progress", Progress, subkeys=bytes, owned=True),
        SchemaValidator("sizes", list[int]),
    ]
    dht = await tables.join(validators=schemas)
    good = {"key": "progress", "value": GOOD, "subkey": b"", "owned": True}
    assert await dht.store(**good)
    assert await dht.store_many({"sizes": [1], "ungoverned": None})
    with pytest.raises(InvalidRecordError, match=cause):
        await dht.store(**good | change)


def test_a_schema_that_cannot_be_used_is_explained(monkeypatch):
    with pytest.raises(UsageError, match="pydantic cannot check"):
        SchemaValidator("key", AsyncDHT)
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(UsageError, match=r"peergrad-dht\[schema\]"):
        SchemaValidator("key", int)
