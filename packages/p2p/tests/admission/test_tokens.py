import asyncio
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

import pytest

from peergrad.p2p import (
    Admission,
    BrokenStreamError,
    Identity,
    Node,
    RefusedError,
    Token,
    TokenAdmission,
)
from peergrad.p2p._admission import _token_admission
from peergrad.p2p._admission._token import sign
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._wire_pb2 import TokenCredentials
from peergrad.utils import UsageError

ORGANISER = Identity(random=Random("organiser"))
START = datetime(2020, 1, 1, tzinfo=UTC)  # Of every simulation.


def token_for(identity, seconds=3600, organiser=ORGANISER):
    return Token.issue(organiser, identity.peer_id, expires=START + timedelta(seconds=seconds))


async def member(sim, through=None, *, file=None, **token_options):
    identity = Identity(random=sim.random)
    token = token_for(identity, **token_options)
    if file:
        file.write_text(str(token))
    rule = TokenAdmission(file or token)
    seeds = through.addresses if through else ()
    node = await sim.add_host().start_node(seeds, identity=identity, admission=rule)
    node.add_handler("/hold/1", lambda stream: stream.at_end())
    node.rule = rule
    return node


class Showing(Admission):
    """Shows what it is given, with none of a `TokenAdmission`'s checks on itself."""

    def __init__(self, credentials):
        self.credentials = lambda: credentials

    async def check(self, applicant):
        pass


def test_a_token_of_format_1_still_opens():
    token = TokenAdmission(Path(__file__).with_name("token-format-1.txt")).token
    assert (str(token.organiser), str(token.peer_id), token.expires_at) == (
        "12D3KooW9y8jEYNjimUkU8cuuyW49rCWLtEgWhvqsQMJUQMfgrED",
        "12D3KooWHsiYUxjypY5ofcuCr4kkxHmdx2utTPnUVWgkfq8dRxCD",
        datetime(2100, 1, 1, tzinfo=UTC),
    )


def test_a_token_survives_being_quoted_and_wrapped():
    token = token_for(Identity())
    text = str(token)
    assert Token.parse(f'\ufeff"{text[:70]}\r\n  {text[70:]}"\n') == token


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (lambda text: text[:-4], "damaged"),
        (lambda text: text[:90] + text[90:100].swapcase() + text[100:], "damaged"),
        (lambda text: text.replace("-1:", "-2:"), "later format"),
        (lambda text: "peer.token", "not a token"),
        (str.encode, "not bytes"),
    ],
)
def test_what_is_no_token_is_named(alter, cause):
    with pytest.raises(UsageError, match=cause):
        Token.parse(alter(str(token_for(Identity()))))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"expires": 3600}, "datetime or a timedelta"),
        ({"expires": timedelta.max}, "years 1 and 10000"),
        ({"organiser": ORGANISER.peer_id}, "organiser's key"),
        ({"peer_id": "alice"}, "not a peer id"),
    ],
)
def test_a_bad_argument_to_issue_is_named(arguments, cause):
    good = {"organiser": ORGANISER, "peer_id": str(ORGANISER.peer_id), "expires": timedelta(1)}
    with pytest.raises(UsageError, match=cause):
        Token.issue(**good | arguments)


def test_tokens_admit_and_a_revocation_ends_a_connection_over_real_sockets():
    def options(identity):
        token = Token.issue(ORGANISER, identity.peer_id, expires=timedelta(hours=1))
        return {"identity": identity, "admission": TokenAdmission(str(token))}

    async def serve():
        seed.core.add_handler("/hold/1", lambda stream: stream.at_end())

    seed_options = options(ORGANISER)
    with Node(**seed_options) as seed, Node(seed.addresses, **options(Identity())) as peer:
        seed.run(serve())
        stream = peer.run(peer.core.open_stream(seed.peer_id, "/hold/1"))
        seed_options["admission"].revoke(peer.peer_id, organiser=ORGANISER)
        with pytest.raises(BrokenStreamError):
            peer.run(stream.read())
        with pytest.raises(RefusedError, match="revoked"):
            peer.ping(seed.peer_id)


@pytest.mark.parametrize(
    ("credentials_of", "cause"),
    [
        (lambda us: b"", "token is missing"),
        (lambda us: token_for(us, seconds=0), "token expired at 2020-01-01 00:00:00 UTC"),
        (lambda us: token_for(Identity()), "for another peer"),
        (lambda us: token_for(us, organiser=us), "from another organiser"),
        (lambda us: TokenAdmission(token_for(us)).credentials()[:-1] + b"!", "damaged or forged"),
        (lambda us: b"\xff", "damaged or forged"),
    ],
)
async def test_a_refused_peer_is_told_why(sim, credentials_of, cause):
    seed, identity = await member(sim), Identity(random=sim.random)
    shown = credentials_of(identity)
    rule = Showing(TokenAdmission(shown).credentials() if isinstance(shown, Token) else shown)
    with pytest.raises(RefusedError, match=cause):
        await sim.add_host().start_node(seed.addresses, identity=identity, admission=rule)
    assert seed.peers == ()


async def test_a_node_whose_own_token_is_of_no_use_does_not_start(sim):
    with pytest.raises(RefusedError, match="token expired"):
        await member(sim, seconds=-1)
    with pytest.raises(RefusedError, match="use that peer's key as identity"):
        await sim.add_host().start_node(admission=TokenAdmission(token_for(Identity())))


async def test_expiry_ends_an_open_connection_on_time(sim):
    seed = await member(sim)
    peer = await member(sim, seed, seconds=200)
    stream = await peer.open_stream(seed.peer_id, "/hold/1")
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now == pytest.approx(200, abs=0.1)
    with pytest.raises(RefusedError, match="token expired"):
        await peer.ping(seed.peer_id)
    peer.rule.renew(token_for(peer.identity))
    assert await peer.ping(seed.peer_id) > 0


async def test_a_token_that_is_renewed_in_time_keeps_its_connections(sim):
    seed = await member(sim)
    peer = await member(sim, seed, seconds=200)
    stream = await peer.open_stream(seed.peer_id, "/hold/1")
    with pytest.raises(UsageError, match="same peer and organiser"):
        peer.rule.renew(token_for(seed.identity))
    peer.rule.renew(token_for(peer.identity, seconds=500))
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now == pytest.approx(500, abs=0.1)


async def test_a_new_token_in_the_file_keeps_connections_or_restores_them(sim, tmp_path):
    seed = await member(sim)
    peer = await member(sim, seed, file=(file := tmp_path / "token"), seconds=200)
    stream = await peer.open_stream(seed.peer_id, "/hold/1")
    await asyncio.sleep(135)
    file.write_text(str(token_for(peer.identity, seconds=500)))
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now == pytest.approx(500, abs=0.1)
    await asyncio.sleep(200)
    file.write_text(str(token_for(peer.identity)))
    assert await peer.ping(seed.peer_id) > 0


async def test_a_token_file_of_no_use_is_named_once_and_changes_nothing(sim, tmp_path, caplog):
    seed = await member(sim)
    peer = await member(sim, seed, file=(file := tmp_path / "token"), seconds=100)
    peer.rule.renew(token := token_for(peer.identity))  # The file's older one must not come back.
    stream = await peer.open_stream(seed.peer_id, "/hold/1")
    old, expired = file.read_text(), token_for(peer.identity, seconds=200)
    for text in old, "", old, token_for(seed.identity), expired:
        file.write_text(str(text))
        await asyncio.sleep(200)
    file.unlink()
    await asyncio.sleep(200)
    await stream.write(b"still open")
    assert peer.rule.token == token
    empty, anothers, sooner = caplog.messages
    assert "is empty" in empty
    assert f"{file} is not taken up: the new token must have the same peer" in anothers
    assert "expires before the one in use" in sooner


async def test_a_revocation_reaches_far_peers_and_later_ones(sim):
    chain = [await member(sim)]
    for _ in range(4):
        chain.append(await member(sim, chain[-1]))
    *others, outcast = chain
    stream = await outcast.open_stream(others[-1].peer_id, "/hold/1")
    chain[0].rule.revoke(outcast.peer_id, organiser=ORGANISER)
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now < 1
    newcomer = await member(sim, others[2])
    outcast.rule.renew(token_for(outcast.identity, seconds=9999))
    for node in [*others, newcomer]:
        with pytest.raises(RefusedError, match="revoked"):
            await outcast.connect(node.addresses)
    assert [len(node.peers) for node in others] == [1, 2, 3, 1]


async def test_only_the_organiser_can_revoke(sim):
    seed = await member(sim)
    victim, rogue = await member(sim, seed), Identity(random=sim.random)
    rule = TokenAdmission(token_for(rogue))
    with pytest.raises(UsageError, match="only the key of the organiser"):
        rule.revoke(victim.peer_id, organiser=rogue)
    forged = TokenCredentials.FromString(rule.credentials())
    forged.revocations.append(sign(rogue, _token_admission._REVOCATION, bytes(victim.peer_id)))
    with pytest.raises(RefusedError, match="not the organiser's"):
        await sim.add_host().start_node(
            seed.addresses, identity=rogue, admission=Showing(forged.SerializeToString())
        )
    await asyncio.sleep(100)
    assert seed.peers == (victim.peer_id,)


async def test_the_most_revocations_still_fit_a_handshake(sim):
    seed, first = await member(sim), Identity(random=sim.random)
    for identity in [first, *(Identity() for _ in range(_token_admission.MAX_REVOCATIONS - 1))]:
        seed.rule.revoke(identity.peer_id, organiser=ORGANISER)
    seed.rule.revoke(first.peer_id, organiser=ORGANISER)
    with pytest.raises(UsageError, match="1,000 peers are revoked already"):
        seed.rule.revoke(seed.peer_id, organiser=ORGANISER)
    assert len((await member(sim, seed)).rule._revocations) == 1000


async def test_a_node_may_start_only_to_revoke(sim):
    seed = await member(sim)
    outcast, visitor = await member(sim, seed), await member(sim, seed)
    visitor.rule.revoke(outcast.peer_id, organiser=ORGANISER)
    await visitor.close()
    await asyncio.sleep(1)
    assert seed.peers == ()


@pytest.mark.parametrize("state", ["all streams in use", "retired"])
async def test_a_renewal_gets_through_a_connection_that_takes_no_more_streams(sim, state):
    seed = await member(sim)
    peer = await member(sim, seed, seconds=20)
    count = 1 if state == "retired" else MuxerLimits().max_outbound_streams
    streams = [await peer.open_stream(seed.peer_id, "/hold/1") for _ in range(count)]
    if state == "retired":
        peer._connections.pool.usable(seed.peer_id).session.retire()
    peer.rule.renew(token_for(peer.identity, seconds=40))
    with pytest.raises(BrokenStreamError):
        await streams[0].read()
    assert sim.now == pytest.approx(40, abs=0.1)
