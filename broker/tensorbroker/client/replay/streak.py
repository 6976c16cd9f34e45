"""Tells whether a learner is quick: whether its updates linger, so that its requests would overtake them anyway."""

import math
import time

_SHORTEST, _LONGEST = 16, 1024  # A learner counts as quick after a streak of so many batches.


class Streak:
    """The batches in a row that a learner has come back for in time. An iterator's consumer owns it."""

    def __init__(self) -> None:
        self._length, self._needed, self._handed_over = 0, _SHORTEST, -math.inf

    @property
    def is_quick(self) -> bool:
        return self._length >= self._needed

    def hand_over(self) -> None:
        self._handed_over = time.monotonic()

    def come_back(self, within: float) -> None:
        if time.monotonic() - self._handed_over < within:
            self._length += 1
        else:
            self.end()

    def end(self) -> None:
        """The end of a quick spell wastes some batches, so after a short one the next must be longer to count."""
        if self.is_quick:
            self._needed = min(2 * self._needed, _LONGEST) if self._length < 4 * self._needed else _SHORTEST
        self._length = 0
