"""Parked requests: in queues by what they wait for, in a heap by when they time out, and in the stats."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tensorbroker.protocol import WAITING, Duty, Request, Session

_SPARE = 1024  # The heap may hold so many entries beyond twice the live ones.
_RETRY = 1.0  # A wait that timed out goes on if it is taken up again within so many seconds.


class WaitQueues:
    """Requests by key. Those with one key wait for the same thing, so only the first is worth trying again."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, OrderedDict[Request, None]] = {}
        self._keys: dict[Request, Hashable] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def park(self, request: Request, key: Hashable) -> None:
        """Puts a request at the end of a key's queue, unless it is in that queue already."""
        if self._keys.get(request, key) != key:
            self.remove(request)
        self._keys[request] = key
        self._queues.setdefault(key, OrderedDict())[request] = None

    def remove(self, request: Request) -> None:
        key = self._keys.pop(request)
        del self._queues[key][request]
        if not self._queues[key]:
            del self._queues[key]

    def keys(self) -> list[Hashable]:
        return list(self._queues)

    def waiting_for(self, key: Hashable) -> Iterable[Request]:
        return self._queues.get(key, ())

    def head(self, key: Hashable) -> Request | None:
        return next(iter(self.waiting_for(key)), None)

    def heads(self) -> list[Request]:
        return [next(iter(queue)) for queue in self._queues.values()]

    def everyone(self) -> list[Request]:
        return list(self._keys)


class Deadlines:
    """A heap of deadlines. Those of answered requests are left in it, and swept out as it grows."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Session, int]] = []  # It holds ids, which pin no answered request's data.
        self._ties = itertools.count()
        self._sweep_at = _SPARE

    @property
    def next(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def add(self, request: Request, deadline: float) -> None:
        heapq.heappush(self._heap, (deadline, next(self._ties), request.session, request.id))
        if len(self._heap) > self._sweep_at:
            self._heap = sorted(entry for entry in self._heap if entry[3] in entry[2].open)
            self._sweep_at = _SPARE + 2 * len(self._heap)

    def overdue(self, now: float) -> Iterator[Request]:
        """Takes out the open requests whose time has passed, but spares those that were admitted and are uploading."""
        while self._heap and self._heap[0][0] <= now:
            _, _, session, request_id = heapq.heappop(self._heap)
            request = session.open.get(request_id)
            if request and request.deadline is not None and request.deadline <= now and request.state in WAITING:
                yield request


class Pauses:
    """The two longest pauses that someone has come back from."""

    __slots__ = ("longest", "second")

    def __init__(self) -> None:
        self.longest = self.second = 0.0

    def note(self, seconds: float) -> None:
        if seconds > self.second:
            self.second, self.longest = sorted((seconds, self.longest))


class WaitStats:
    """One side of a resource. The engine moves `waiting` up and down as it works, and calls `update` when done."""

    __slots__ = ("_active", "_began", "_duty", "_ended", "_since", "clients", "first", "pauses", "served", "waiting")

    def __init__(self, now: float) -> None:
        self.waiting = 0
        self.clients: set[Session] = set()
        self.served: float | None = None
        self.first = math.inf  # It was first served at this time.
        self.pauses = Pauses()  # In these, its clients were connected, and were neither served nor waiting.
        self._active = math.inf  # A pause began at this time. It is infinite while none can have.
        self._duty = Duty(now)
        self._since: float | None = None  # Someone has waited ever since this time.
        self._began, self._ended = now, -math.inf  # These bound the latest run of waits.

    def serve(self, session: Session, now: float) -> None:
        self.clients.add(session)
        if self.served is None:
            self.first = now
        elif now - self._active > self.pauses.second and self._since is None:
            self.pauses.note(now - self._active)
        self.served = self._began = self._active = now

    def leave(self, session: Session) -> None:
        """The time until another client takes the last one's place is no pause."""
        self.clients.discard(session)
        if not self.clients:
            self._active = math.inf

    def quiet(self, now: float) -> float:
        """For how long nobody has been served or has waited. It is 0 until the first is served."""
        if self.waiting or self.served is None:
            return 0.0
        return now - (self.served if self._active == math.inf else self._active)

    def poll(self, now: float) -> None:
        """Someone waits by asking again and again, as a shard's learners do."""
        if now - self._ended > _RETRY or (self.served is not None and self.served >= self._ended):
            self._began = now
        self.pauses.note(now - self._active)
        self._ended, self._active = now, math.inf if self.served is None else now

    def update(self, now: float) -> None:
        if self.waiting and self._since is None:
            if now - self._ended > _RETRY or self._began >= self._ended:
                self._began = now
            self._since = now
            self.pauses.note(now - self._active)
            self._duty.switch(True, now)
        elif not self.waiting and self._since is not None:
            if now > self._since:  # A request that timed out at once has not waited.
                self._ended = now
            self._since, self._active = None, math.inf if self.served is None else now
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
