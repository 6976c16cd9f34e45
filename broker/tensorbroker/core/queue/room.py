"""How many more items a queue has room for, and whether a batch can ever fill in the memory that it can get."""

import bisect
import sys
from typing import NamedTuple

from tensorbroker._errors import Invalid, LimitExceeded
from tensorbroker.core.budget import UPLOAD, Budget
from tensorbroker.core.queue.items import Items
from tensorbroker.core.queue.runs import Run
from tensorbroker.core.resource import Resource

PUT, RESERVED_PUT = "put", "put reserved"
"""Puts wait under these keys. One that holds reserved memory waits apart, lest it wait behind one that needs it."""

MEMORY = "memory"  # This limit is `max_memory`, or a quota.


class Freed(NamedTuple):
    """What dropping some items would give back."""

    items: int = 0
    payload: int = 0
    memory: int = 0


_NOTHING = Freed()


class Room:
    """One queue's limits, and what it has learned from the puts that did not fit."""

    def __init__(self, queue: Resource, items: Items) -> None:
        self.crammed = False  # The last put found no room while no item was held, so no larger batch can ever form.
        self.deadlocked = False  # Queues whose batches cannot fill hold the memory that each of them needs.
        self._wanted = 0  # The last put that lacked memory needed so many bytes.
        self._queue, self._items = queue, items
        self._context, self._budget = queue.context, queue.budget
        self._smallest = min(queue.budget.whole, queue.budget, key=lambda budget: budget.limit)
        self._capacity, self._max_bytes = queue.settings["capacity"], queue.settings["max_bytes"]
        self._blocks = queue.settings["on_full"] == "block"

    def footprint(self, run: Run) -> int:
        """The memory that each of a run's items counts for. That is as if it were alone, so a cut changes nothing."""
        return run.stride + len(run.form or run.value.layout) + self._budget.overhead + self._items.index_bytes

    def refusal(self, run: Run) -> LimitExceeded | None:
        if self._max_bytes is not None and run.size > self._max_bytes:
            limit = f"max_bytes is {self._max_bytes:,}"
        elif self.footprint(run) > self._smallest.limit:
            limit = f"{self._smallest.name} is {self._smallest.limit:,}"
        else:
            return None
        return LimitExceeded(f"an item of {run.size:,} bytes can never fit {self._queue}: {limit}")

    def measure(self, run: Run, reserved: int, freed: Freed = _NOTHING) -> tuple[int, str]:
        """How many items like this run's would fit, and the limit that leaves no room for more."""
        items, budget, left = self._items, self._budget, self._items.count - freed.items
        room, limit = sys.maxsize if self._capacity is None else self._capacity - left, "capacity"
        if (
            self._max_bytes is not None
            and (most := (self._max_bytes - items.payload + freed.payload) // run.size) < room
        ):
            room, limit = most, "max_bytes"
        if room > 0 and not reserved:
            spare, footprint = self._spare(budget), self.footprint(run)
            most = max((freed.memory + spare) // footprint, not left and freed.memory + budget.free >= footprint)
            if most < room:
                room, limit = int(most), MEMORY
        return max(room, 0), limit

    def _spare(self, budget: Budget) -> int:
        """A batch that its consumer waits for may use the room for weights, which can pass the limit if they must."""
        has_weights = self._budget.set_aside or self._context.budget.set_aside
        return budget.spare(20, for_weights=not (has_weights and not self._items.held and self._least_batch()))

    def tightest(self) -> Budget:
        """The budget that bounds the next put. An empty queue may use the headroom too."""
        return self._budget.tightest(self._spare if self._items.count else lambda budget: budget.free)

    def to_drop(self, run: Run, reserved: int) -> tuple[int, int]:
        """How many of the oldest ready items must go to make room for a run, and how many of its own then fit."""
        freed, (room, limit) = _NOTHING, self.measure(run, reserved)
        for victim in self._items.ready:
            if room >= run.count:
                break
            self.note_full(limit, run)

            def after(count: int, before: Freed = freed, victim: Run = victim) -> Freed:
                items, payload, memory = before
                return Freed(items + count, payload + count * victim.size, memory + count * self.footprint(victim))

            fewer = range(1, victim.count)
            freed = after(
                1 + bisect.bisect_left(fewer, run.count, key=lambda n: self.measure(run, reserved, after(n))[0])
            )
            room, limit = self.measure(run, reserved, freed)
        return (freed.items, room) if room else (0, 0)

    def note_full(self, limit: str, run: Run) -> None:
        queue, items = self._queue, self._items
        if limit == MEMORY and items.count:
            self._wanted = self.footprint(run)
            if queue not in self._context.jammed:
                self._context.jammed[queue] = self
                queue.notify()
        ours_alone = limit == "max_bytes" or queue.account.bytes > self.tightest().limit / 2
        if limit != "capacity" and ours_alone and items.count and not items.held and not self.crammed:
            self.crammed = True
            queue.notify()

    def require_fillable(self, count: int) -> None:
        """Raises if a consumer would wait for ever for a batch of this size."""
        if self._cannot_fill(count):
            raise Invalid(
                f"a batch of {count:,} can never fill: {self._queue} runs out of bytes at {self._items.count:,} items; "
                f"raise max_bytes or {self.tightest().name}"
            )
        if self._is_deadlocked(count):
            name = self.tightest().name
            raise Invalid(
                f"a batch of {count:,} can never fill: {self._queue} holds {self._items.count:,} items, and the rest "
                f"of {name} is held by tables, weights or other queues whose batches cannot fill; raise {name}"
            )

    def _cannot_fill(self, count: int) -> bool:
        if not (self.crammed and self._items.ready):
            return False
        if self._blocks:
            return self._has_waiting_put()
        return bool(count * min(run.size for run in self._items.ready) > (self._max_bytes or self._smallest.limit))

    def _is_deadlocked(self, count: int) -> bool:
        """Whether this queue's batch needs more memory than could come free, and so does that of every rival.

        Its rivals are the queues that are short of the same budget.
        """
        jammed = self._context.jammed
        if self._queue in jammed and not self.deadlocked and self._is_jammed():
            budget = self.tightest()
            others = (each for each in jammed.values() if each is not self and each._is_jammed())
            others = (each for each in others if each.tightest() is budget)
            stuck: dict[Room, int] = {each: least for each in others if (least := each._least_batch())} | {self: count}
            # A lone queue also waits for stores, since it is held up by nobody who is waiting in turn.
            passing = budget.held["queue"] + budget.held[UPLOAD] + budget.held["store"] * (len(stuck) == 1)
            room = budget.spare(20, for_weights=False) + passing - sum(each._queue.account.bytes for each in stuck)
            if all((stuck[each] - each._items.count) * each._wanted > room for each in stuck):
                for each in stuck:
                    each.deadlocked = True
                    each._queue.notify()
        return self.deadlocked and self._is_jammed()

    def _is_jammed(self) -> bool:
        return not self._items.held and (not self._blocks or self._has_waiting_put())

    def _has_waiting_put(self) -> bool:
        return any(map(self._queue.wait_queues.head, (PUT, RESERVED_PUT)))

    def _least_batch(self) -> int:
        """The size of the smallest whole batch that a consumer waits for, or 0."""
        return min((key for key in self._queue.wait_queues.keys() if type(key) is int), default=0)  # noqa: SIM118
