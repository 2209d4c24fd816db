"""Manifests are equal if they name the same bytes, and are quick to compare."""

from dataclasses import replace

import torch

from peergrad.averaging import Float16, Lossless, SharedState
from peergrad.averaging._transfer._server import HashedState


def manifest_of(state, codec=None, version=0):
    return HashedState.of(SharedState(state=state, version=version), codec or Lossless()).manifest


def test_manifests_differ_by_version_structure_values_and_codec():
    state = {"a": torch.ones(4096)}
    usual, encoded = manifest_of(state), manifest_of(state, Float16())
    others = [
        manifest_of(state, version=1),
        manifest_of({"b": state["a"]}),
        manifest_of({"a": 2 * state["a"]}),
        replace(usual, encodings=encoded.encodings),
    ]
    assert usual == manifest_of(state)
    assert len({usual, *others}) == 5


def test_comparing_manifests_reads_nothing_that_grows_with_the_state():
    class Unread(bytes):
        def __eq__(self, other):
            raise AssertionError("a download would read this again after every chunk")

        __hash__ = None

    usual = manifest_of({"a": torch.ones(4)})
    assert usual == replace(usual, outline=Unread(usual.outline), hashes=Unread(usual.hashes))
