"""Tokens and credentials come back, and damage to them is noticed."""

import asyncio
import base64
from datetime import UTC, datetime
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p import AdmissionError, Applicant, Identity, PeerId, Token, TokenAdmission
from peergrad.utils import UsageError

ORGANISER, MEMBER, OUTCAST = (Identity(random=Random(seed)) for seed in range(3))
TOKEN = Token.issue(ORGANISER, MEMBER.peer_id, expires=datetime(2100, 1, 1, tzinfo=UTC))

peer_ids = st.builds(
    lambda start, rest: PeerId(bytes.fromhex(start) + rest),
    st.sampled_from(["002408011220", "00250802122102", "1220"]),  # Ed25519, secp256k1 and a hash.
    st.binary(min_size=32, max_size=32),
)
# Punctuation that the formats use, a digit that is not ASCII, and half of a surrogate pair.
insertions = st.text(st.sampled_from("/:[].%=-_ \n\x00019abOl\u0663\ud800"), max_size=3)


@st.composite
def mutated(draw, originals, insertions):
    """One of `originals`, with a few short runs replaced."""
    data = draw(st.sampled_from(originals))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(insertions) + data[start + draw(st.integers(0, 3)) :]
    return data


def accepted(parse, inputs, error):
    """The results for those of `inputs` that `parse` does not refuse with `error`."""
    results = []
    for data in inputs:
        try:
            results.append(parse(data))
        except error:
            continue
    return results


def prefixes(data):
    return [data[:size] for size in range(len(data))]


def with_each_byte_altered(data):
    return [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]


@given(peer_ids, st.integers(0, 2**37), st.integers(0, 250))
def test_a_token_comes_back_even_when_wrapped(peer_id, seconds, column):
    date = datetime.fromtimestamp(seconds, UTC)
    text = str(Token.issue(ORGANISER, peer_id, expires=date))
    token = Token.parse(f'"{text[:column]}\r\n{text[column:]}"')
    assert (token.peer_id, token.organiser, token.expires_at) == (peer_id, ORGANISER.peer_id, date)
    assert str(token) == text


def test_a_token_cut_short_or_altered_at_any_byte_is_refused():
    name, encoded = str(TOKEN).split(":")
    altered = [
        f"{name}:{base64.urlsafe_b64encode(data).decode()}"
        for data in with_each_byte_altered(base64.urlsafe_b64decode(encoded + "=="))
    ]
    assert not accepted(Token.parse, prefixes(str(TOKEN)) + altered, UsageError)


@given(mutated([str(TOKEN)], insertions))
def test_damaged_text_gives_the_same_grant_or_a_usage_error(text):
    for token in accepted(Token.parse, [text], UsageError):
        assert (token.peer_id, token.organiser) == (MEMBER.peer_id, ORGANISER.peer_id)
        assert token.expires_at == TOKEN.expires_at


def credentials_with_a_revocation():
    rule = TokenAdmission(TOKEN)
    rule.revoke(OUTCAST.peer_id, organiser=ORGANISER)
    return rule.credentials()


async def revoked_by(credentials):
    """Whom a peer has banned after seeing `credentials`, or None if it refuses them."""
    rule = TokenAdmission(TOKEN)
    try:
        await rule.check(Applicant(peer_id=MEMBER.peer_id, credentials=credentials, now=0))
    except AdmissionError:
        return None
    return [PeerId(peer_id) for peer_id in rule._revocations]


async def test_credentials_cut_short_or_altered_at_any_byte_revoke_nobody():
    credentials = credentials_with_a_revocation()
    assert await revoked_by(credentials) == [OUTCAST.peer_id]
    cut = [await revoked_by(data) for data in prefixes(credentials)]
    assert [each for each in cut if each is not None] == [[]]  # The token alone.
    assert not any([await revoked_by(data) for data in with_each_byte_altered(credentials)])


@given(mutated([credentials_with_a_revocation()], st.binary(max_size=3)))
def test_damaged_credentials_revoke_nobody_else(credentials):
    assert asyncio.run(revoked_by(credentials)) in (None, [], [OUTCAST.peer_id])
