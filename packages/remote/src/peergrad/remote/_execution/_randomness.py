"""Makes a pass repeatable if its module draws random numbers, and costs little if it draws none.

torch's generators belong to the whole process, so seeding them would disturb its other threads. A
module therefore runs unseeded at first, and again with its pass's seed if a generator has moved.
"""

import platform
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import ClassVar, TypeVar

import torch
import xxhash

T = TypeVar("T")

CPU = torch.device("cpu")
_seeding = threading.Lock()


class NeedsSeedError(Exception):
    """A batch of several passes has drawn random numbers, so each must run alone."""


class PassSeeder:
    """Remembers in which of its modes one module drew random numbers the last time."""

    _seedings: ClassVar = 0
    """It changes whenever any thread sets the generators, which could hide another's draws."""

    def __init__(self) -> None:
        self._drawing: set[Hashable] = set()

    def run(
        self, function: Callable[[], T], device: torch.device, mode: Hashable, seed: int | None
    ) -> tuple[T, bytes]:
        """Returns the result, with a digest of its draws if it made any. It may run it twice."""
        devices = _with_generators(device)
        if mode not in self._drawing:
            before = PassSeeder._seedings, _bytes_of(devices)
            result = function()
            if (PassSeeder._seedings, _bytes_of(devices)) == before:
                return result, b""
            del result
            self._drawing.add(mode)
        if seed is None:
            raise NeedsSeedError
        with seeded(device, seed):
            fresh = _bytes_of(devices)
            result = function()
            after = _bytes_of(devices)
        if after == fresh:
            self._drawing.discard(mode)
            return result, b""
        return result, xxhash.xxh3_64_digest(b"".join(after))


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """The block draws from `seed`, and leaves the generators as they were. One runs at a time."""
    devices = _with_generators(device)
    with _seeding:
        saved = [_state_of(each) for each in devices]
        try:
            _set(devices, [torch.Generator(each).manual_seed(seed).get_state() for each in devices])
            yield
        finally:
            _set(devices, saved)


def has_own_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "get_rng_state")


def kind_of_generator(device: torch.device) -> str:
    """One seed gives the same numbers only where this is the same."""
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    hardware = name_of(device) if name_of else f"{platform.machine()} {device.type}"
    return f"torch {torch.__version__.partition('+')[0]} on {hardware}"


def _with_generators(device: torch.device) -> list[torch.device]:
    return [CPU, device] if has_own_generator(device) else [CPU]


def _state_of(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _bytes_of(devices: list[torch.device]) -> list[bytes]:
    return [_state_of(each).numpy().tobytes() for each in devices]


def _set(devices: list[torch.device], states: list[torch.Tensor]) -> None:
    PassSeeder._seedings += 1  # noqa: SLF001
    for device, state in zip(devices, states, strict=True):
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
