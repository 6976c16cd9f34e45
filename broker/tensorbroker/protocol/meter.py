"""A counter that knows its recent rate, with no timer."""

_WINDOW = 5.0


class Meter:
    __slots__ = ("_mark", "_previous", "last", "total")

    def __init__(self, now: float) -> None:
        self.total = 0
        self.last: float | None = None  # when it last moved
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
        return (self.total - total) / max(now - since, 0.1)

    def _advance(self, now: float) -> None:
        was_idle = now - self._mark[0] >= 2 * _WINDOW
        self._previous = (now - _WINDOW, self.total) if was_idle else self._mark
        self._mark = (now, self.total)
