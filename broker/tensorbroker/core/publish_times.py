"""When the versions of some weights came out, so that a subscriber's lag can be told in seconds."""

import bisect

_MOST = 256


class PublishTimes:
    """Versions and their times. Old ones are thinned out, so a lag may be understated by a fifth, never overstated."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, float]] = []
        self._first, self._count = 0.0, 0

    @property
    def interval(self) -> float | None:
        """The mean time between publishes."""
        return (self._marks[-1][1] - self._first) / (self._count - 1) if self._count > 1 else None

    def add(self, version: int, now: float) -> None:
        if not self._count:
            self._first = now
        self._count += 1
        if len(self._marks) >= _MOST:
            self._thin(now)
        self._marks.append((version, now))

    def superseded(self, version: int) -> float | None:
        """When a version newer than this one came out, if one has in this run of the broker."""
        index = bisect.bisect_right(self._marks, version, key=lambda mark: mark[0])
        return self._marks[index][1] if index < len(self._marks) else None

    def _thin(self, now: float) -> None:
        kept = self._marks[:1]
        for mark, following in zip(self._marks[1:], self._marks[2:], strict=False):
            if now - following[1] < 0.8 * (now - kept[-1][1]):
                kept.append(mark)
        self._marks = [*kept, self._marks[-1]]
