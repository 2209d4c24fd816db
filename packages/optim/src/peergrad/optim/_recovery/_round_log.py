"""The latest rounds, kept for the peers that missed them."""

from collections import deque
from itertools import dropwhile

from peergrad.optim._local._updates import Round
from peergrad.optim._state._history import History

# A snapshot may be a round behind the latest, and one more may commit before it is on its way.
MIN_ROUNDS = 2
MAX_ROUNDS = 16
MAX_ROUNDS_FOR_A_JOINER = 1024
MAX_BYTES = 2**28


class RoundLog:
    def __init__(self) -> None:
        self._rounds: deque[Round] = deque()

    def add(self, latest: Round, *, has_joiner: bool) -> None:
        """`latest` must follow the last round."""
        self._rounds.append(latest)
        limit = MAX_ROUNDS_FOR_A_JOINER if has_joiner else MAX_ROUNDS
        nbytes = sum(each.nbytes for each in self._rounds)
        while len(self._rounds) > limit or (nbytes > MAX_BYTES and len(self._rounds) > MIN_ROUNDS):
            nbytes -= self._rounds.popleft().nbytes

    def after(self, history: History) -> list[Round]:
        """The rounds that lead from `history` to our latest step, if we still have them all."""
        return list(dropwhile(lambda each: each.parent != history, self._rounds))

    def clear(self) -> None:
        self._rounds.clear()
