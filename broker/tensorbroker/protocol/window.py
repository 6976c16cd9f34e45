"""Keeps a client's background calls within the broker's `parked_requests`, by holding back those that have no room.

Each lane has a share of that limit, so that parked calls of one lane never keep another's from the broker. A call goes
after the chores and writes that were made before it. It jumps that line only if someone waits for it, or if the writes
ahead are parked, and then it takes along those of its own resource. While they are parked, every other resource may
still have one write out.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator

from tensorbroker.protocol.call import CHORE, PREFETCH, WAITED, WRITE, Call, Lane

_SHARES = {CHORE: 1 / 8, WRITE: 1 / 4, PREFETCH: 3 / 8}
_ALL_SHARES = 7 / 8  # Calls that jump the line may use this much. The rest is kept for callers who wait.


class Window:
    """The calls that are held, and the background calls that are out. The I/O thread owns it."""

    def __init__(self, calls: dict[int, Call], limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.moved = -math.inf  # A background write last went out then.
        self.stalled = False  # The writes that were out have been found parked, since the held ones began to wait.
        self._calls = calls  # These are all the session's open calls, whether held or out.
        self._held: list[OrderedDict[Call, None]] = [OrderedDict() for _ in Lane]
        self._out: list[set[Call]] = [set() for _ in Lane]
        self._urgent: dict[Call, None] = {}
        self._writes_changed = False  # A resource may have come to have writes that are held, and none that is out.

    @property
    def holds_chores(self) -> bool:
        return bool(self._held[CHORE])

    @property
    def holds_writes(self) -> bool:
        return bool(self._held[WRITE])

    def admit(self, call: Call) -> bool:
        """Whether a new call may go at once. If not, the caller must `hold` it."""
        if self.held:
            return False
        if call.lane is not WAITED:
            if len(self._calls) > self.limit or not self._has_share(call.lane):
                return False
            self._count_out(call, call.since)
        return True

    def hold(self, call: Call) -> None:
        self._held[call.lane][call] = None
        self.held += 1
        self._writes_changed |= call.lane is WRITE

    def expedite(self, call: Call) -> None:
        if call in self._held[call.lane]:
            self._urgent[call] = None

    def close(self, call: Call) -> None:
        if self.held and call in self._held[call.lane]:
            self._release(call)
        elif call.lane is not WAITED:
            self._out[call.lane].discard(call)
            self._writes_changed |= call.lane is WRITE

    def due(self, now: float) -> Iterator[Call]:
        """Takes out the held calls that may now go, in the order to send them."""
        if self.stalled and self._writes_changed:
            self._writes_changed, busy = False, set(map(_resource, self._out[WRITE]))
            firsts = {_resource(call): call for call in reversed(self._held[WRITE])}
            self._urgent |= {call: None for resource, call in firsts.items() if resource not in busy}
        while self._urgent and self._has_spare():
            yield from self._jump(next(iter(self._urgent)), now)
        before = math.inf
        for lane, held in zip(Lane, self._held, strict=True):
            while held and (call := next(iter(held))).id < before and self._has_room(lane):
                yield self._take(call, now)
            if held and lane in (CHORE, WRITE):
                before = min(before, next(iter(held)).id)
        while self.stalled and self._held[WAITED]:
            yield from self._jump(next(iter(self._held[WAITED])), now)

    def _jump(self, call: Call, now: float) -> Iterator[Call]:
        resource, ahead = _resource(call), (*self._held[CHORE], *self._held[WRITE])
        for earlier in [other for other in ahead if other.id < call.id and _resource(other) == resource]:
            if earlier in self._held[earlier.lane] and self._has_spare():
                yield self._take(earlier, now)
        if call in self._held[call.lane] and (call.lane is WAITED or self._has_spare()):
            yield self._take(call, now)

    def _has_share(self, lane: Lane) -> bool:
        return len(self._out[lane]) < self.limit * _SHARES[lane]

    def _has_room(self, lane: Lane) -> bool:
        return lane is WAITED or (self._has_share(lane) and len(self._calls) - self.held < self.limit)

    def _has_spare(self) -> bool:
        return sum(map(len, self._out)) < self.limit * _ALL_SHARES and len(self._calls) - self.held < self.limit

    def _take(self, call: Call, now: float) -> Call:
        self._release(call)
        if call.lane is not WAITED:
            self._count_out(call, now)
        return call

    def _release(self, call: Call) -> None:
        del self._held[call.lane][call]
        self._urgent.pop(call, None)
        self.held -= 1
        self.stalled &= self.holds_writes

    def _count_out(self, call: Call, now: float) -> None:
        self._out[call.lane].add(call)
        if call.lane is WRITE:
            self.moved = now


def _resource(call: Call) -> tuple[str, str | None]:
    return call.header["op"].partition(".")[0], call.header.get("name")
