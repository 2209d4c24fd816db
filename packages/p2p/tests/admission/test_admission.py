"""Secrets and users' own rules."""

import asyncio
import logging
import math

import pytest

from peergrad.p2p import (
    Admission,
    AdmissionError,
    AsyncNode,
    BrokenStreamError,
    Identity,
    Node,
    RefusedError,
)
from peergrad.p2p._admission._secret import Secret
from peergrad.p2p._security._secure_channel import SecureChannel
from peergrad.utils import UsageError

SECRET = "correct horse battery staple"


async def hold(stream):
    await stream.at_end()


async def test_peers_with_one_secret_admit_each_other(world):
    server = await world.node(secret=SECRET)
    client = await world.node(server.addresses, secret=SECRET)
    assert await client.ping(server.peer_id) > 0
    assert await server.ping(client.peer_id) > 0


@pytest.mark.parametrize(
    ("secret", "cause"), [(None, "secret is missing"), (SECRET + "!", "secret is wrong")]
)
async def test_a_stranger_is_told_why_and_the_node_goes_on_serving(world, secret, cause):
    server = await world.node(secret=SECRET)
    with pytest.raises(RefusedError, match=cause):
        await world.node(server.addresses, secret=secret)
    assert server.peers == ()
    assert (await world.node(server.addresses, secret=SECRET)).peers == (server.peer_id,)


async def test_the_listener_must_prove_the_secret_too(sim):
    stranger = await sim.add_host().start_node()
    member = await sim.add_host().start_node(secret=SECRET)
    with pytest.raises(AdmissionError, match=r"does not admit that peer: the secret is missing"):
        await member.connect(stranger.addresses)
    assert sim.now < 1
    await asyncio.sleep(1)
    assert member.peers == stranger.peers == ()


def test_a_proof_holds_for_one_handshake_in_one_direction():
    secret = Secret(SECRET)
    proof = secret.prove(b"one", as_dialler=True)
    assert secret.is_proved_by(proof, b"one", as_dialler=True)
    assert not secret.is_proved_by(proof, b"one", as_dialler=False)
    assert not secret.is_proved_by(proof, b"other", as_dialler=True)


async def test_an_overheard_proof_admits_nobody(sim):
    class Parrot:
        heard = b"nothing yet"

        def prove(self, transcript, *, as_dialler):
            return self.heard

        def is_proved_by(self, proof, transcript, *, as_dialler):
            self.heard = proof
            return True

    member, stranger = (
        await sim.add_host().start_node(secret=SECRET),
        await sim.add_host().start_node(),
    )
    stranger._connections._gater._secret = parrot = Parrot()
    with pytest.raises(AdmissionError, match="secret is wrong"):
        await member.connect(stranger.addresses)
    assert len(parrot.heard) == 32
    with pytest.raises(RefusedError, match="secret is wrong"):
        await stranger.connect(member.addresses)


async def test_the_secret_never_travels_and_is_never_logged(sim, monkeypatch, caplog):
    plaintexts, send = [], SecureChannel.send
    monkeypatch.setattr(SecureChannel, "send", lambda *a: (plaintexts.append(a[1]), send(*a)))
    caplog.set_level(logging.DEBUG)
    server = await sim.add_host().start_node(secret=SECRET)
    await sim.add_host().start_node(server.addresses, secret=SECRET)
    with pytest.raises(RefusedError) as refusal:
        await sim.add_host().start_node(server.addresses, secret=SECRET + "!")
    assert "refusing" in caplog.text
    assert SECRET not in caplog.text + str(refusal.value)
    sent = b"".join(plaintexts)
    assert b"secret is wrong" in sent
    assert SECRET.encode() not in sent
    assert Secret(SECRET)._key not in sent


async def test_another_libp2p_stack_gets_nothing_from_a_node_with_a_secret(sim):
    server = await sim.add_host().start_node(secret=SECRET)
    stock = await sim.add_host().start_node()
    stock._connections._upgrader._instance = b""

    async def skip_admission(peer, as_relay):
        return stock._enforcer.begin(peer.peer_id)

    stock._connections._gater.admit = skip_admission
    await stock.connect(server.addresses)
    with pytest.raises(BrokenStreamError):
        await stock.ping(server.peer_id)
    assert server.peers == ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_secret_is_the_same_however_it_was_saved_and_read(tmp_path, encoding):
    path = tmp_path / "my secret"
    path.write_bytes("ouvre-toi, sésame\r\n".encode(encoding))
    forms = [path, "\ufeffouvre-toi, sésame\n", "ouvre-toi, sésame\n".encode()]
    assert {Secret(form)._key for form in forms} == {Secret("ouvre-toi, sésame")._key}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"secret": ""}, "secret is empty"),
        ({"secret": b" \n"}, "secret is empty"),
        ({"secret": 918273}, "not int$"),
        ({"admission": "peergrad-token-1:"}, r"TokenAdmission\(token\)"),
        ({"admission": Admission}, "must be an Admission"),
    ],
)
def test_a_bad_secret_or_rule_is_refused_before_the_node_starts(options, cause):
    with pytest.raises(UsageError, match=cause):
        AsyncNode(**options)


def test_a_guarded_node_may_listen_everywhere_with_no_warning(caplog):
    with Node(listen="0.0.0.0:0", secret=SECRET):
        assert caplog.records == []


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_function_of_the_peer_id_is_a_rule_in_both_directions(sim, is_async):
    friend = Identity(random=sim.random)

    async def is_friend(peer_id):
        return peer_id == friend.peer_id

    rule = is_friend if is_async else {friend.peer_id}.__contains__
    server = await sim.add_host().start_node(admission=rule)
    await sim.add_host().start_node(server.addresses, identity=friend)
    stranger = await sim.add_host().start_node()
    with pytest.raises(RefusedError, match="not among those allowed"):
        await stranger.connect(server.addresses)
    with pytest.raises(AdmissionError, match="not among those allowed"):
        await server.connect(stranger.addresses)
    assert server.peers == (friend.peer_id,)


class Teams(Admission):
    def __init__(self, team, recheck=None):
        self.team, self.recheck, self.banned = team, recheck, set()

    def credentials(self):
        return self.team

    async def check(self, applicant):
        if applicant.credentials in self.banned:
            raise AdmissionError(f"team {applicant.credentials.decode()} is banned\x1b[2J")
        return self.recheck


@pytest.mark.parametrize("how", ["changed", "timer", "new credentials"])
async def test_a_rule_that_changes_its_mind_ends_open_connections(sim, how, caplog):
    ours, theirs = Teams(b"red", recheck=30 if how == "timer" else math.inf), Teams(b"blue")
    server = await sim.add_host().start_node(admission=ours)
    server.add_handler("/hold/1", hold)
    client = await sim.add_host().start_node(server.addresses, admission=theirs)
    stream = await client.open_stream(server.peer_id, "/hold/1")
    ours.banned.add(b"green" if how == "new credentials" else b"blue")
    if how == "new credentials":
        theirs.team = b"green"
        theirs.changed()
    elif how == "changed":
        ours.changed()
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now == pytest.approx(30 if how == "timer" else 0, abs=0.1)
    for _ in range(2):
        with pytest.raises(RefusedError, match=r"team (blue|green) is banned \[2J"):
            await client.ping(server.peer_id)
    assert ["is banned" in record.message for record in caplog.records] == [True]


async def test_a_change_during_a_handshake_is_not_missed(sim):
    class Fickle(Teams):
        async def check(self, applicant):
            await super().check(applicant)
            self.banned.add(b"")
            self.changed()

    server = await sim.add_host().start_node(admission=Fickle(b""))
    await sim.add_host().start_node(server.addresses)
    await asyncio.sleep(1)
    assert server.peers == ()


@pytest.mark.logs_errors
@pytest.mark.parametrize(
    "answer", [False, "yes", 0, -1, math.nan, KeyError("a bug"), asyncio.CancelledError()], ids=repr
)
async def test_a_rule_that_fails_or_answers_oddly_admits_nobody(sim, answer):
    class Odd(Admission):
        async def check(self, applicant):
            if isinstance(answer, BaseException):
                raise answer
            return answer

    server = await sim.add_host().start_node(admission=Odd())
    with pytest.raises(RefusedError, match="admission rule"):
        await sim.add_host().start_node(server.addresses)


async def test_credentials_may_fill_their_limit_and_no_more(world):
    server = await world.node(admission=Teams(bytes(2**18)))
    client = await world.node(server.addresses, admission=Teams(bytes(2**18)))
    assert await client.ping(server.peer_id) > 0
    with pytest.raises(UsageError, match="at most 262,144 bytes"):
        await world.node(admission=Teams(bytes(2**18 + 1)))


@pytest.mark.logs_errors
async def test_a_rule_that_breaks_later_ends_its_connections_and_fails_new_ones(sim):
    async def cancelled(applicant):
        raise asyncio.CancelledError

    rule = Teams(b"red", recheck=30)
    peer = await sim.add_host().start_node()
    node = await sim.add_host().start_node(peer.addresses, admission=rule)
    rule.check = cancelled
    await asyncio.sleep(31)
    assert node.peers == ()
    rule.team = "not bytes"
    with pytest.raises(AdmissionError, match="rule failed"):
        await node.connect(peer.addresses)


async def test_the_time_granted_runs_from_the_check(sim):
    async def ponder(peer_id):
        return await asyncio.sleep(7, True)

    rule = Teams(b"", recheck=20)
    server = await sim.add_host().start_node(admission=rule)
    await sim.add_host().start_node(server.addresses, admission=ponder)
    rule.banned.add(b"")
    await asyncio.sleep(20.1 - sim.now)
    assert server.peers == ()
