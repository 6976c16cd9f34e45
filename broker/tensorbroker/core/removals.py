"""The latest resets and deletions, for the clients that were away at the time. Times are the ticks of `new_origin`."""

import itertools
import math
from typing import NamedTuple

TICK = 32e-9  # Seconds.

_MOST = 4096


class Removal(NamedTuple):
    namespace: str
    kind: str | None  # This is None for a reset, which removes every resource.
    name: str


class RemovalLog:
    def __init__(self) -> None:
        self._ticks: dict[Removal, int] = {}  # The oldest is first.

    def add(self, removal: Removal, tick: int) -> Removal | None:
        """Returns the removal that was forgotten to make room, if any."""
        self._ticks.pop(removal, None)
        self._ticks[removal] = tick
        if len(self._ticks) <= _MOST:
            return None
        del self._ticks[oldest := next(iter(self._ticks))]
        return oldest

    def entries(self) -> list[tuple[Removal, int]]:
        return list(self._ticks.items())

    def latest(self, namespace: str, kind: str, name: str) -> int:
        """When a resource was last removed, or 0."""
        return max(self._ticks.get(Removal(namespace, *which), 0) for which in ((kind, name), (None, "")))

    def missed(self, namespace: str, since: int, now: int) -> list[tuple[str | None, str, float]]:
        """A namespace's removals after a tick, each with its age in seconds.

        If some may have been forgotten, there is also a reset of infinite age: the client then trusts nothing that it
        had fetched, but gives up no write.
        """
        later = list(itertools.takewhile(lambda entry: entry[1] > since, reversed(self._ticks.items())))
        found = [(each.kind, each.name, (now - tick) * TICK) for each, tick in later if each.namespace == namespace]
        return [*found, (None, "", math.inf)] if len(later) == _MOST else found
