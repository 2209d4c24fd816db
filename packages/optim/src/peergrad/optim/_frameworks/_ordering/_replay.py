"""Reads a stream more than once, and tells whether it gave the same samples."""

import copy
import inspect
import multiprocessing.queues
import queue
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset
from xxhash import xxh3_64

T = TypeVar("T")

_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_USED_UP_BY_READING = Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue


class ReadOnceError(Exception):
    """The stream draws on something that reading uses up."""


def is_from_datasets(stream: object) -> bool:
    return isinstance(stream, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def shallow_copy(thing: T) -> T:
    """Unlike `copy.copy`, it never runs the class's own code, which may share or drop state."""
    twin = object.__new__(type(thing))
    vars(twin).update(vars(thing))
    return twin


def snapshot(stream: Any) -> Any:
    """Returns a stream that will yield what this one would. It shares the data."""
    if is_from_datasets(stream):
        return copy.deepcopy(stream)
    reached = []
    if inspect.isfunction(method := getattr(type(stream), "__iter__", None)):
        names = inspect.getclosurevars(method)
        reached = [*names.nonlocals.values(), *names.globals.values()]
    # A dataset with a `__next__` is its own iterator, and a copy has its own position.
    is_spent = isinstance(stream, Iterator) and not isinstance(stream, IterableDataset)
    if is_spent or any(isinstance(each, _USED_UP_BY_READING) for each in reached):
        raise ReadOnceError
    try:
        twin = shallow_copy(stream)
    except TypeError:  # It is of a built-in type.
        return stream
    vars(twin).update({name: _snapshot_part(part) for name, part in vars(stream).items()})
    return twin


def _snapshot_part(part: Any) -> Any:
    if isinstance(part, IterableDataset):
        return snapshot(part)
    if isinstance(part, _USED_UP_BY_READING):
        raise ReadOnceError
    if isinstance(part, torch.Generator):
        return torch.Generator(part.device).set_state(part.get_state())
    if isinstance(part, _GENERATORS) and not isinstance(part, random.SystemRandom):
        return copy.deepcopy(part)
    if type(part) in (list, tuple) and part and isinstance(part[0], IterableDataset | Iterator):
        return type(part)(map(_snapshot_part, part))
    # A stream may shuffle or drain these in place.
    is_indices = type(part) is np.ndarray and part.ndim == 1 and part.nbytes <= 2**24
    return copy.copy(part) if is_indices or isinstance(part, list | dict | set | deque) else part


def fingerprint(sample: object) -> int:
    digest = xxh3_64()
    for part in _contents(sample, depth=6):
        digest.update(part)
    return digest.intdigest()


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from _contents(value.tolist(), depth)
    elif callable(getattr(value, "tobytes", None)):  # It is an array or an image.
        yield value.tobytes()
    elif depth:
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", ())
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(part, depth - 1)
