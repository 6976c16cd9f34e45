"""Work that would stall the loop if it were done at once: generators that yield between steps, and freeing memory."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

STEP = 2048  # One step handles about so many small entries.

_ENTRY_BYTES = 16 << 10  # Freeing so many bytes takes as long as freeing one more entry.


class Chores:
    """They take turns, one step in each turn of the loop. The loop's thread owns them."""

    def __init__(self) -> None:
        self._chores: deque[Iterator[None]] = deque()
        self._garbage: deque[tuple[dict[Any, Any], Callable[[Any], int]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._chores or self._garbage)

    def start(self, chore: Iterator[None]) -> None:
        """The first step is taken at once, so a short chore is over when this returns."""
        for _ in chore:
            self._chores.append(chore)
            break

    def dispose(self, entries: dict[Any, Any], size_of: Callable[[Any], int] = lambda _: 0) -> None:
        """Empties a dict that nothing else uses any more. `size_of` gives the bytes of one of its values."""
        if entries:
            self._garbage.append((entries, size_of))

    def step(self) -> None:
        if self._chores:
            self.start(self._chores.popleft())
        left = STEP
        while self._garbage and left > 0:
            entries, size_of = self._garbage[0]
            while entries and left > 0:
                left -= 1 + size_of(entries.popitem()[1]) // _ENTRY_BYTES
            if not entries:
                self._garbage.popleft()
