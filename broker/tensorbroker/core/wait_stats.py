"""How long the readers or the writers of one resource are kept waiting, and who they are."""

import math
from typing import Any

from tensorbroker.protocol import Duty, Session

_RETRY = 1.0  # A wait that timed out goes on if it is taken up again within so many seconds.


class WaitStats:
    """One side of a resource. The engine moves `waiting` up and down as it works, and calls `update` when done."""

    __slots__ = ("_began", "_duty", "_ended", "_since", "clients", "served", "waiting")

    def __init__(self, now: float) -> None:
        self.waiting = 0
        self.clients: set[Session] = set()
        self.served: float | None = None
        self._duty = Duty(now)
        self._since: float | None = None  # Someone has waited ever since this time.
        self._began, self._ended = now, -math.inf  # These bound the latest run of waits.

    def serve(self, session: Session, now: float) -> None:
        self.clients.add(session)
        self.served = self._began = now

    def poll(self, now: float) -> None:
        """Someone waits by asking again and again, as a shard's learners do."""
        if now - self._ended > _RETRY or (self.served is not None and self.served >= self._ended):
            self._began = now
        self._ended = now

    def update(self, now: float) -> None:
        if self.waiting and self._since is None:
            if now - self._ended > _RETRY or self._began >= self._ended:
                self._began = now
            self._since = now
            self._duty.switch(True, now)
        elif not self.waiting and self._since is not None:
            if now > self._since:  # A request that timed out at once has not waited.
                self._ended = now
            self._since = None
            self._duty.switch(False, now)

    def stalled(self, now: float) -> float:
        if self.waiting:
            return now - self._began
        return max(self._ended - self._began, 0.0) if now - self._ended <= _RETRY else 0.0

    def stats(self, now: float) -> dict[str, Any]:
        seconds, share = self._duty.read(now)
        idle = None if self.served is None else now - self.served
        return {"waiting": self.waiting, "seconds": seconds, "share": share, "stalled": self.stalled(now), "idle": idle}


class AbsentWaits:
    """The waits for tables and queues that nobody has created, by namespace, kind and name."""

    def __init__(self) -> None:
        self._sides: dict[tuple[str, str, str], WaitStats] = {}
        self._prune_at = 64

    def side(self, key: tuple[str, str, str], now: float) -> WaitStats:
        if key not in self._sides:
            if len(self._sides) >= self._prune_at:
                self._sides = {other: side for other, side in self._sides.items() if side.waiting or side.stalled(now)}
                self._prune_at = 64 + 2 * len(self._sides)
            self._sides[key] = WaitStats(now)
        return self._sides[key]
