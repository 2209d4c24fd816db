"""Makes seeds, and random states that a sampler or a stream has to itself."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def draw_seeds(seed: int) -> list[int]:
    """Seeds torch, numpy and `random`. Two ranks or workers get the same seed only where their
    generators are in step, so they go on sharing the draws that they shared, and no others.
    """
    draws = torch.randint(2**31, (), device="cpu").item(), np.random.random(), random.random()
    return [derive(seed, draw) for draw in draws]


class Randomness:
    """This stands in for the global generators and `generators`, and leaves them as they were."""

    def __init__(
        self, seeds: Sequence[int], generators: Sequence[tuple[torch.Generator, int]] = ()
    ) -> None:
        for_torch, for_numpy, for_python = seeds
        seeded = [(torch.default_generator, for_torch), *generators]
        self._generators = [generator for generator, _ in seeded]
        self._states: list[Any] = [
            random.Random(for_python).getstate(),
            np.random.RandomState(for_numpy % 2**32).get_state(),
            *(torch.Generator(each.device).manual_seed(seed).get_state() for each, seed in seeded),
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for_python, for_numpy, *others = self._states
        self._states = [random.getstate(), np.random.get_state()]
        self._states += [generator.get_state() for generator in self._generators]
        random.setstate(for_python)
        np.random.set_state(for_numpy)
        for generator, state in zip(self._generators, others, strict=True):
            generator.set_state(state)
