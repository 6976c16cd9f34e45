"""Where parked requests wait: in queues by what they wait for, and in a heap by when they time out."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator

from tensorbroker.protocol import WAITING, Request, Session

_SPARE = 1024  # The heap may hold so many entries beyond twice the live ones.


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
