"""Work that would stall the loop if it were done at once. Each chore is a generator, which yields between its steps."""

from collections import deque
from collections.abc import Iterator
from typing import Any

STEP = 2048  # One step handles about so many entries.


class Chores:
    """They take turns, one step in each turn of the loop. The loop's thread owns them."""

    def __init__(self) -> None:
        self._chores: deque[Iterator[None]] = deque()

    def __bool__(self) -> bool:
        return bool(self._chores)

    def start(self, chore: Iterator[None]) -> None:
        """The first step is taken at once, so a short chore is over when this returns."""
        for _ in chore:
            self._chores.append(chore)
            break

    def step(self) -> None:
        if self._chores:
            self.start(self._chores.popleft())

    def dispose(self, *dicts: dict[Any, Any]) -> None:
        """Empties dicts that nothing else uses any more, since freeing a million entries takes a second."""
        self.start(_emptying(dicts))


def _emptying(dicts: tuple[dict[Any, Any], ...]) -> Iterator[None]:
    left = STEP
    for entries in dicts:
        while len(entries) > left:
            for _ in range(left):
                entries.popitem()
            yield
            left = STEP
        left -= len(entries)
        entries.clear()
