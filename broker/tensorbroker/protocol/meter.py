"""Counters that know their recent rates, with no timer. Each belongs to the one thread that moves it."""

import math

_WINDOW = 5.0


class Meter:
    """A running total, with its time and value at the starts of the last two windows."""

    __slots__ = ("_mark", "_previous", "last", "total")

    def __init__(self, now: float) -> None:
        self.total = 0
        self.last: float | None = None  # The total last grew at this time.
        self._previous = self._mark = (now, 0)

    def add(self, amount: int, now: float) -> None:
        if now - self._mark[0] >= _WINDOW:
            self._advance(now)
        self.total += amount
        self.last = now

    def rate(self, now: float) -> float:
        """The amount a second, over the last five to ten seconds."""
        if now - self._mark[0] >= _WINDOW:
            self._advance(now)
        since, total = self._previous
        # A young meter counts a whole window too. Over its own short life, one batch would read as a flood.
        return (self.total - total) / max(now - since, _WINDOW)

    def _advance(self, now: float) -> None:
        was_idle = now - self._mark[0] >= 2 * _WINDOW
        self._previous = (now - _WINDOW, self.total) if was_idle else self._mark
        self._mark = (now, self.total)


class Duty:
    """For how long something has been on: in all, and as a share of recent time, which fades over `memory` seconds."""

    __slots__ = ("_at", "_memory", "_on", "_seconds", "_share")

    def __init__(self, now: float, memory: float = _WINDOW) -> None:
        self._at, self._memory = now, memory
        self._on, self._seconds, self._share = False, 0.0, 0.0

    def switch(self, on: bool, now: float) -> None:
        self._seconds, self._share = self.read(now)
        self._on, self._at = on, now

    def read(self, now: float) -> tuple[float, float]:
        elapsed = max(now - self._at, 0.0)
        share = self._on + (self._share - self._on) * math.exp(-elapsed / self._memory)
        return self._seconds + self._on * elapsed, share
