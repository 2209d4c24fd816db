"""The picker says which chunk a donor should be asked for next. It does no I/O."""

from collections import deque
from collections.abc import Container, Iterable, Sequence


class ChunkPicker:
    """Knows which chunks are still missing, and how many donors owe each."""

    def __init__(self, missing: Sequence[int]) -> None:
        self._missing = set(missing)
        # Chunks that were claimed or have arrived stay in it until they reach the front.
        self._queue = deque(missing)
        self._claims: dict[int, int] = {}

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def first_unclaimed(self) -> int | None:
        while self._queue:
            index = self._queue[0]
            if index in self._missing and index not in self._claims:
                return index
            self._queue.popleft()
        return None

    def worth_duplicating(self, own: Container[int]) -> list[int]:
        """Returns what others owe: first what fewest owe, and of that the last requested."""
        theirs = [index for index in reversed(self._claims) if index not in own]
        return sorted(theirs, key=self._claims.__getitem__)

    def claim(self, index: int) -> None:
        if index in self._missing:
            self._claims[index] = self._claims.get(index, 0) + 1

    def release(self, indices: Iterable[int]) -> None:
        """Undoes `claim`, for a donor that will send no more."""
        for index in indices:
            if index in self._claims:
                self._claims[index] -= 1
                if not self._claims[index]:
                    del self._claims[index]
                    self._queue.appendleft(index)

    def finish(self, index: int) -> bool:
        """Notes that a chunk has been stored, and tells whether that is news."""
        is_news = index in self._missing
        self._missing.discard(index)
        self._claims.pop(index, None)
        return is_news
