"""Weak secrets are refused, and no secret, key or token shows in an error or a `repr`."""

import argparse
import base64
import os
import re
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from random import Random

import pytest

from peergrad.p2p import (
    Address,
    AsyncNode,
    Identity,
    PeerId,
    Token,
    TokenAdmission,
    add_node_flags,
    node_options_from,
)
from peergrad.p2p._admission import _secret
from peergrad.p2p._admission._secret import how_to_make_one
from peergrad.utils import UsageError, redact

KEY = Identity(random=Random(0))
TOKEN = Token.issue(KEY, KEY.peer_id, expires=timedelta(days=1))
CONFIDENTIAL = {
    "random": "Zq3_xW9-kLm2Pv8RtY5nB7cD1fG4hJ6sA0eU_iO-yXw",
    "base64": "/q3+xW9/kLm2Pv8RtY5nB7cD1fG4hJ6sA0eU//O+yXw=",
    "key": base64.b64encode(KEY._encode()).decode(),
    "token": str(TOKEN),
    "words": "stapled:horsepower batteries corrected",
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PEERGRAD_SECRET", raising=False)


def options_from(*words):
    add_node_flags(parser := argparse.ArgumentParser())
    return node_options_from(parser.parse_args(words))


def shows(text, confidential):
    bare = confidential.removeprefix("peergrad-token-1:")
    return any(bare[start : start + 7] in text for start in range(len(bare) - 6))


def test_a_secret_needs_16_bytes_wherever_it_comes_from(monkeypatch):
    Path("short").write_text(short := " fifteen bytes..\n")
    monkeypatch.setenv("PEERGRAD_SECRET", short)
    for secret in short, short.encode(), Path("short"), options_from()["secret"]:
        with pytest.raises(UsageError, match=f"too short.*`{re.escape(how_to_make_one())}`"):
            AsyncNode(secret=secret)
    AsyncNode(secret="é" * 8)


@pytest.mark.parametrize(
    "name",
    [
        "A File That Exists",
        "swarm.secret",
        "my-long-swarm.secret",
        "path/to/swarm.secret",
        "~/Secrets/Our Swarm",
        "/run/secrets/our_swarm",
        "My Secrets/Swarm.dat",
        "C:\\Users\\Me\\Swarm",
    ],
)
def test_a_files_name_is_no_secret_even_where_the_file_is_missing(name):
    Path("A File That Exists").touch()
    for secret in name, name.encode():
        with pytest.raises(UsageError, match=r"looks like a file's name.*secret=Path"):
            AsyncNode(secret=secret)


def test_random_secrets_are_never_taken_for_paths_and_never_quoted():
    random = Random(0)
    for data in (random.randbytes(24) for _ in range(2000)):
        for text in base64.b64encode(data), base64.urlsafe_b64encode(data), data.hex().encode():
            assert _secret._as_bytes(text) == text
            assert text.decode() not in redact(text.decode())
        assert _secret._as_bytes(data) == data.strip()


def test_without_the_command_the_advice_is_a_line_that_works(monkeypatch):
    monkeypatch.setattr(_secret, "find_spec", lambda _: None)
    with pytest.raises(UsageError) as refusal:
        AsyncNode(listen="0.0.0.0:0")
    line = str(refusal.value).split("`")[1]
    subprocess.run(line.replace("python3", sys.executable), shell=True, check=True)
    assert Path("swarm.secret").stat().st_mode & 0o777 == 0o600
    AsyncNode(listen="0.0.0.0:0", secret=Path("swarm.secret"))


@pytest.mark.parametrize("kind", CONFIDENTIAL)
def test_what_is_given_in_the_wrong_place_is_not_shown(kind):
    text = CONFIDENTIAL[kind]
    Path("file").write_text(text)
    Path("wide").write_text(text, "utf-16")
    mistakes = [
        lambda: AsyncNode(text),
        lambda: AsyncNode(text.encode()),
        lambda: AsyncNode(Path("file")),
        lambda: AsyncNode(f"{text}@/ip4/127.0.0.1/tcp/1"),
        lambda: AsyncNode(listen=Path(text)),
        lambda: AsyncNode(secret=Path(text)),
        lambda: AsyncNode(secret=Path("wide")),
        lambda: AsyncNode(admission=text),
        lambda: AsyncNode(secret=text, admission="open"),
        lambda: TokenAdmission(Path(text)),
        lambda: Token.parse(text[:-3]),
        lambda: Address.parse(text),
        lambda: PeerId.parse(text),
    ]
    if kind != "words":  # Those would make a file's name as good as any.
        mistakes.append(lambda: AsyncNode(identity=text))
    for mistake in mistakes:
        with pytest.raises(UsageError) as refusal:
            mistake()
        assert not shows("".join(traceback.format_exception(refusal.value)), text)
    assert sorted(path.name for path in Path().iterdir()) == ["file", "wide"]


def test_no_repr_shows_one(monkeypatch):
    monkeypatch.setenv("PEERGRAD_SECRET", CONFIDENTIAL["random"])
    node = AsyncNode(**(options := options_from()))
    text = f"{options} {[KEY, TOKEN, TokenAdmission(TOKEN), node, vars(node)]}"
    assert not any(shows(text, each) for each in CONFIDENTIAL.values())


def test_open_goes_with_no_secret_and_no_token(monkeypatch):
    assert options_from("--open")["admission"] == "open"
    for flag in "--secret-file", "--token-file":
        with pytest.raises(UsageError, match=f"--open admits anyone, so it cannot go with {flag}"):
            options_from("--open", flag, "file")
    monkeypatch.setenv("PEERGRAD_SECRET", CONFIDENTIAL["random"])
    with pytest.raises(UsageError, match=r"cannot go with \$PEERGRAD_SECRET"):
        options_from("--open")


def test_what_a_key_file_holds_does_not_become_a_files_name():
    for seed in range(20):
        # As the shell gives it for `--identity "$(cat peer.key)"`.
        content = os.fsdecode(Identity(random=Random(seed))._encode().replace(b"\0", b""))
        with pytest.raises(UsageError, match="looks like a key"):
            Identity.from_file(content)
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["trainer-node-03-eu-west-1-identity", "key-123e4567-e89b-12d3-a456-426614174000"]
)
def test_a_key_file_may_have_a_long_name(name):
    assert Identity.from_file(name).peer_id == Identity.from_file(name).peer_id
    with pytest.raises(UsageError, match="looks like a key"):
        Identity.from_file(Random(0).randbytes(16).hex())


def test_a_peers_bad_address_is_not_looked_up_on_disk(monkeypatch):
    """Merely to look at a path may block, or mount what it names."""
    name, looked_up = b"/net/some.host/share", []
    encoded = bytes([53, len(name)]) + name + b"\x06\x00\x01"
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "lexists", looked_up.append)
        assert Address.decode_all([encoded], KEY.peer_id) == ()
    assert looked_up == []


@pytest.mark.parametrize(
    "secret", ["our-lab-password:2024", "correct/horse/battery/staple", "this.is.our.swarm.secret"]
)
def test_a_secret_with_the_form_of_an_address_or_a_path_is_not_shown_as_a_files_name(secret):
    with pytest.raises(UsageError, match="cannot read the secret file") as caught:
        AsyncNode(secret=Path(secret))
    assert secret not in str(caught.value)
