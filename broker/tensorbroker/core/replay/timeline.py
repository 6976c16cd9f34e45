"""When a table's items were inserted, as a few runs of items that came close together.

A run lasts a 64th of the age of the oldest item, which bounds the error of an age. So the number of runs grows only
with the logarithm of that age: 1,200 for a week.
"""

from collections import deque
from dataclasses import dataclass

_RUNS_PER_SPAN = 64
_SHORTEST_SECONDS = 0.01


@dataclass(slots=True)
class _Run:
    start: int
    stop: int
    began: float
    mean: float  # Its items came at this time, on average.


class Timeline:
    def __init__(self, now: float) -> None:
        self._runs: deque[_Run] = deque()
        self._born = now  # Items that the journal brought back count as inserted at this time.

    def add(self, start: int, stop: int, first: int, now: float) -> None:
        """Items `start` to `stop` have come, and those before `first` are gone."""
        runs = self._runs
        while runs and runs[0].stop <= first:
            runs.popleft()
        if not runs and first < start:
            runs.append(_Run(first, start, self._born, self._born))
        if runs and now - runs[-1].began < max((now - runs[0].began) / _RUNS_PER_SPAN, _SHORTEST_SECONDS):
            last = runs[-1]
            last.stop = stop
            last.mean += (now - last.mean) * (stop - start) / (stop - last.start)
        else:
            runs.append(_Run(start, stop, now, now))

    def ages(self, first: int, end: int, now: float) -> tuple[float, float] | tuple[None, None]:
        """The oldest and the mean age of items `first` to `end`."""
        if first == end:
            return None, None
        runs = self._runs or [_Run(first, end, self._born, self._born)]
        total = sum((run.stop - max(run.start, first)) * (now - run.mean) for run in runs)
        return now - runs[0].began, total / (end - first)
