"""The search finds the very best live cells, and asks about few prefixes."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from peergrad.remote._experts._beam_search import NO_CELL, find_best_cells, unflatten


def search(scores, k, live):
    asked, running = [], find_best_cells(scores, k)
    try:
        prefixes = next(running)
        while True:
            asked += prefixes
            children = [{c[len(p)] for c in live if c[: len(p)] == p} for p in prefixes]
            prefixes = running.send(children)
    except StopIteration as end:
        return end.value.tolist(), asked


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.integers(1, 6),
    st.sampled_from([0, 0.1, 0.4, 1]),
    st.randoms(use_true_random=True),
)
def test_it_finds_what_trying_every_live_cell_would(sizes, k, density, random):
    cells = list(itertools.product(*map(range, sizes)))
    live = [each for each in cells if random.random() < density]
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    scores = [torch.randn(5, size, generator=generator) for size in sizes]
    found, asked = search(scores, k, live)
    for token, row in enumerate(found):
        totals = {c: sum(float(s[token, n]) for s, n in zip(scores, c, strict=True)) for c in live}
        best = [cells.index(each) for each in sorted(live, key=totals.get, reverse=True)[:k]]
        assert row == best + [NO_CELL] * (k - len(best))
    assert len(asked) == len(set(asked))


def test_in_a_full_grid_the_questions_grow_with_the_axes_and_not_the_cells():
    for sizes in (8, 8), (64, 64), (16, 16, 16), (8, 8, 8, 8):
        live = [unflatten(each, sizes) for each in range(math.prod(sizes))]
        _, asked = search([torch.randn(1, size) for size in sizes], 4, live)
        assert len(asked) == 1 + 4 * (len(sizes) - 1)


def test_scores_that_are_not_finite_and_numbers_outside_the_grid_do_no_harm():
    scores = [torch.tensor([[torch.nan, -torch.inf], [torch.inf, 0]])] * 2
    found, _ = search(scores, 3, [(0, 1), (1, 1), (1, 2), (7, 0)])
    assert found == [[1, 3, NO_CELL]] * 2
