"""When parked requests time out. Those that are answered first are left in the heap, and swept out as it grows."""

import heapq
import itertools
import math
from collections.abc import Iterator

from tensorbroker.protocol.server_session import Request, Session

_SPARE = 1024  # entries beyond twice the live ones


class Deadlines:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Session, int]] = []  # ids, so that an answered request's data is freed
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
        """Takes out the open requests whose time has passed. One that is uploading has been admitted, and is spared."""
        while self._heap and self._heap[0][0] <= now:
            _, _, session, request_id = heapq.heappop(self._heap)
            request = session.open.get(request_id)
            if request and request.deadline is not None and request.deadline <= now and not request.uploading:
                yield request
