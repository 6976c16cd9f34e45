"""Work that would stall the loop if it were done at once: generators that yield between steps, and freeing memory."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

STEP = 2048  # One step handles about so many small entries.

_ENTRY_BYTES = 16 << 10  # Freeing so many bytes takes as long as freeing one more entry.


class Pause:
    """A chore yields one to stand aside while another thread works for it. The loop's thread calls `end`."""

    def __init__(self) -> None:
        self.is_over = False
        self.resume: Callable[[], None] | None = None

    def end(self) -> None:
        self.is_over = True
        resume, self.resume = self.resume, None
        if resume is not None:
            resume()


Chore = Iterator[Pause | None]


class Chores:
    """They take turns, one step in each turn of the loop. The loop's thread owns them."""

    def __init__(self) -> None:
        self._chores: deque[Chore] = deque()
        self._garbage: deque[tuple[dict[Any, Any], Callable[[Any], int]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._chores or self._garbage)

    def start(self, chore: Chore) -> None:
        """The first step is taken at once, so a short chore is over when this returns."""
        for pause in chore:
            if pause is None or pause.is_over:
                self._chores.append(chore)
            else:
                pause.resume = functools.partial(self._chores.append, chore)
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
