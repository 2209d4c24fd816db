"""The DHT's values, keys, contacts and entries, and the requests that carry them."""

from dataclasses import replace

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import POSITION_BYTES, decode_key, encode_key, position_of
from peergrad.dht._records._validation import Validators
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import Contact
from peergrad.dht._serving._service import DHTService
from peergrad.dht._serving._storage import Storage
from peergrad.p2p import Address, AsyncNode
from peergrad.p2p._base._framing import parse_protobuf
from peergrad.utils import ProtocolError, Runtime, deserialize, serialize
from tools.fuzz._target import Whole, run
from tools.fuzz._wire import THEM, US

NODE = AsyncNode(identity=US)  # Never started.
STOPPED = Runtime(clock=lambda: 0, wall_clock=lambda: 0)
KEY = encode_key(("key", 1, b"\xff"))
VALUE = serialize({"list": [None, True, -1, 0.5], (1, "tuple"): b"bytes"})
CONTACT = Contact.of(THEM.peer_id, Address.parse_all("192.0.2.1:80 seed.example:1"), 7).encoded
UNOWNED = Entry(
    subkey=encode_key(0), version=3, writer=b"w", value=VALUE, expires_at=60, guarded_until=90
)
OWNED = replace(UNOWNED, writer=bytes(THEM.peer_id)).signed_by(THEM, KEY, lifetime=60)
ENTRIES = [UNOWNED.to_wire(0), OWNED.to_wire(0)]
STORE = wire.StoreRequest(
    sender=CONTACT, writes=[wire.Write(key=KEY, entry=entry) for entry in ENTRIES]
)
FIND = wire.FindRequest(
    sender=CONTACT,
    queries=[
        wire.Query(want=want, position=position_of(KEY).to_bytes(POSITION_BYTES), subkey=b"\0")
        for want in ("CONTACTS", "VERSIONS", "VALUE", "SUBKEYS", "DIGEST", "NOTHING")
    ],
)


class Server(DHTService):
    caller = THEM.peer_id

    def __init__(self) -> None:
        neighbours = Neighbours(NODE, 1, DHTLimits())
        neighbours.is_server = True
        validators = Validators(lambda _: True)  # With one, the service decodes each record.
        super().__init__(neighbours, Storage(STOPPED.clock, DHTLimits()), validators, STOPPED)


def read_entry(data: bytes) -> Entry:
    entry = Entry.from_wire(parse_protobuf(wire.Entry, data), now=0)
    entry.verify(KEY)
    return entry


def is_genuine(entry: Entry) -> bool:
    """Of an owned entry, only the time that is left may differ from what was signed."""
    return not entry.ownership or replace(entry, expires_at=60, guarded_until=90) == OWNED


def store_and_find(store: bytes, find: bytes) -> wire.FindReply:
    server = Server()
    run(server.store(parse_protobuf(wire.StoreRequest, store)))
    return run(server.find(parse_protobuf(wire.FindRequest, find)))


def is_readable(reply: wire.FindReply) -> bool:
    """Or else one peer's bad write would get an honest server blamed by its readers."""
    entries = [entry for answer in reply.answers for entry in answer.entries]
    return all(is_genuine(read_entry(entry.SerializeToString())) for entry in entries)


PARSERS = [
    Whole(
        parse=deserialize,
        check=lambda _, value: repr(deserialize(serialize(value))) == repr(value),
        errors=(ProtocolError,),
        seeds=[VALUE],
    ),
    Whole(
        parse=decode_key,
        check=lambda data, key: encode_key(key) == data,
        errors=(ProtocolError,),
        seeds=[KEY],
    ),
    Whole(
        parse=Contact.decode,
        check=lambda _, contact: all(a.peer_id == contact.peer_id for a in contact.addresses()),
        errors=(ProtocolError,),
        seeds=[CONTACT],
    ),
    Whole(
        parse=read_entry,
        check=lambda _, entry: is_genuine(entry),
        errors=(ProtocolError,),
        seeds=[entry.SerializeToString() for entry in ENTRIES],
    ),
    # A later field replaces an earlier one, so these short inputs alter one field at a time.
    Whole(
        parse=lambda data: read_entry(OWNED.to_wire(0).SerializeToString() + data),
        check=lambda _, entry: is_genuine(entry),
        errors=(ProtocolError,),
        seeds=[
            wire.Entry(version=OWNED.version).SerializeToString(),
            wire.Entry(subkey=OWNED.subkey).SerializeToString(),
            wire.Entry(ownership=wire.Ownership(lifetime=60)).SerializeToString(),
        ],
    ),
    Whole(
        parse=lambda data: store_and_find(data, FIND.SerializeToString()),
        check=lambda _, reply: is_readable(reply),
        errors=(ProtocolError,),
        seeds=[STORE.SerializeToString()],
    ),
    Whole(
        parse=lambda data: store_and_find(STORE.SerializeToString(), data),
        check=lambda _, reply: is_readable(reply),
        errors=(ProtocolError,),
        seeds=[FIND.SerializeToString()],
    ),
]
