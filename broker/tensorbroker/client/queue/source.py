"""What a process keeps for one queue, and how the items that it is given become batches and are acknowledged."""

import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal

from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.device import Staged
from tensorbroker.client.prefetch import Source
from tensorbroker.client.queue.collate import items_in, revive_arrays, stack
from tensorbroker.client.queue.puts import Puts
from tensorbroker.client.registry import ResourceState, settings_in
from tensorbroker.client.weights.own_copy import NOTHING
from tensorbroker.client.weights.state import WeightsState
from tensorbroker.protocol import CHORE, Call, Settings
from tensorbroker.protocol.call import DONE
from tensorbroker.protocol.operations import MOST_BATCHES
from tensorbroker.wire import SHARED, Header

Collate = Literal["stack", "list"] | Callable[[list[Any]], Any]

_HASTY, _HABIT = 0.0002, 8  # A hasty consumer has come back for a batch within so many seconds, so many times running.
_FEW = 8  # So many small values, or runs, are stacked in less time than it takes to hand them to a thread.


class QueueState(ResourceState):
    """Any thread may take from the buffers and the deques, since each step is atomic."""

    kind = "queue"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection.registry, name)
        self._connection = connection
        self.puts = Puts(connection, self.keep)
        self.writers.append(self.puts)
        self.reservations = Buffers(keep=4)
        self.singles: dict[bytes | None, ItemSource] = {}  # The keys are the settings that handles passed.
        # For each device, these are the items that an interrupted `pop` may have acknowledged, with their ids.
        self.interrupted: defaultdict[str, deque[tuple[Any, list[int]]]] = defaultdict(deque)

    def disconnected(self) -> None:
        self.puts.disconnected()

    def removed(self) -> None:
        super().removed()
        self.reservations, self.interrupted, self.singles = Buffers(keep=4), defaultdict(deque), {}

    def open(self, address: Header, deadline: float | None) -> Settings:
        return settings_in(self._connection.run(self.opening(address, deadline)))

    def attach(self, address: Header, deadline: float | None) -> Settings:
        """The queue's settings, which the client needs in order to create it again should the broker restart."""
        return self.settings or self.open(address, deadline)


class _Get(Call):
    newest = NOTHING  # The client knew of this version of the queue's weights when it asked, and so did the broker.
    broke_collate = False
    waiting = False  # It was sent with that flag set, which has not been changed since.
    acknowledges: Sequence[Call] = ()


class ItemSource(Source[Any]):
    """`fields` are those of a get. Its `consumer` tells an iterator's items from those of the client's others."""

    state: QueueState

    def __init__(
        self,
        connection: Connection,
        address: Header,
        fields: Header,
        collate: Collate,
        device: Any,
        prefetch: int | None = None,
    ) -> None:
        self.connection = self.carrier = connection
        self.state, self._address, self._collate = connection.resource(QueueState, address["name"]), address, collate
        self._header = {"op": "queue.get", **address, **fields, "runs": True}
        self._delivery, self._moves = connection.delivery(device), device is not None
        self._buffers = Buffers(keep=32)
        self._fetches_late = prefetch == 0 and not (callable(collate) or self._delivery.slow)  # It overlaps nothing.
        self._weights: WeightsState | None = None  # It is set if the queue has a `max_lag`.
        self._max_lag = 0
        self._consumed: dict[Call, list[int]] = {}  # The broker may not know yet that these batches are done.
        self._handed, self._hasty_steps = 0.0, 0  # The consumer got a quick batch then, and has hurried so many times.

    def is_slow(self, call: Call) -> bool:
        if self._collate == "stack" and not self._delivery.slow:
            return len(call.received) > _FEW or sum([value.size for value in call.received]) >= SHARED
        return self._delivery.slow or self._collate != "list"

    def set_waiting(self, call: Call, waiting: bool) -> None:
        if waiting:
            self.connection.send_lingering()  # The items that it waits for may be answers to writes that linger.
        assert isinstance(call, _Get)
        if self._header["max_wait"] is not None and not (waiting and call.waiting):
            call.waiting = False
            self.connection.set_waiting(call, waiting)

    def advance(self, deadline: float | None) -> None:
        change = 1 if time.monotonic() - self._handed < _HASTY else -_HABIT  # One late step may be the scheduler's.
        self._hasty_steps = min(max(self._hasty_steps + change, 0), 2 * _HABIT)
        self.is_hasty = (self._hasty_steps >= _HABIT or self._fetches_late) and not self.connection.lacked
        if self._consumed and not self.is_hasty:  # Ctrl-C may have stopped the get that these were to ride on.
            self.connection.post(self._send_consumed)
        settings = self.state.attach(self._address, deadline)
        if settings["max_lag"] is None:
            self._weights = None
        else:
            self._weights = self.connection.resource(WeightsState, settings["weights"])
            self._max_lag = settings["max_lag"]

    def is_outdated(self, call: Call, deadline: float | None) -> bool:
        return super().is_outdated(call, deadline) or self._lags(call, deadline)

    def _lags(self, call: Call, deadline: float | None) -> bool:
        """Whether a version that has come out since the batch was asked for leaves any of its items too far behind."""
        assert isinstance(call, _Get)
        oldest = call.result.get("oldest", 0)  # The first release does not say, so any of its items may be.
        if self._weights is None or oldest is None:
            return False
        uploader = self._weights.uploader
        pending, newest = uploader.pending or 0, self._weights.newest
        if newest != call.newest and newest[1] - oldest > self._max_lag:
            return True
        if pending - oldest > self._max_lag:  # The broker would grant the same items until it has that version.
            self.connection.outwait(uploader, uploader.flushed(), deadline)
            return True
        return False

    def request(self) -> _Get:
        call = _Get(self._header)
        call.private = self._collate != "stack"  # Stacking copies the items, so the user never sees their segments.
        if self._weights is not None:
            call.newest = self._weights.newest
        call.on_orphan = lambda call: self.connection.submit(self._settlement(unused=call.result["items"]))
        return call

    def request_several(self, most: int) -> Call:
        """The batches that are done are acknowledged in the same message."""
        self.connection.retract(self._send_consumed)
        call, consumed = self.request(), self._consumed.copy()
        acknowledged = list(chain(*consumed.values()))
        call.header = {**call.header, "batches": min(most, MOST_BATCHES), "ack": acknowledged, "waiting": True}
        call.acknowledges, call.waiting = list(consumed), True
        return call

    def split(self, call: Call) -> list[Call]:
        assert isinstance(call, _Get)
        for done in call.acknowledges:
            self._consumed.pop(done, None)
        parts: list[Call] = []
        result, count, start = call.result, self._header["count"], 0
        for index, length in enumerate(result["batches"]):
            parts.append(part := _Get(self._header))
            items, values = slice(index * count, (index + 1) * count), slice(start, start + length)
            start += length
            part.result = {**result, "items": result["items"][items], "runs": result["runs"][values]}
            part.received, part.newest = call.received[values], call.newest
            part.removals, part.doubtful, part.state, part.done = call.removals, call.doubtful, DONE, True
        return parts

    def handing_over(self, call: Call) -> None:
        """A consumer may count as hasty unless its batches have a long way to come, or much to go through."""
        is_mapped = self.connection.maps_segments and not self.connection.status.relayed
        is_quick = not self.is_slow(call) or (is_mapped and self._collate == "stack" and not self._delivery.slow)
        if is_quick and self._header["max_wait"] is None:
            self._handed = time.monotonic()

    def prepare(self, call: Call) -> Staged[Any]:
        received = call.received, call.result.get("runs"), self.connection.status.limits
        if self._collate == "stack":
            return self._delivery.stage(functools.partial(stack, *received, self._buffers))
        if not callable(self._collate):
            return self._delivery.stage(functools.partial(items_in, *received))
        items = items_in(*received, self.connection.revive)
        try:
            batch = self._collate(items)
        except Exception:
            assert isinstance(call, _Get)
            call.broke_collate = True
            raise
        return self._delivery.stage(functools.partial(revive_arrays, batch)) if self._moves else Staged(batch)

    def take_one(self, deadline: float | None) -> tuple[Any, list[int]]:
        """One item, with its id."""
        (item,), call = self.take(deadline)
        return item, call.result["items"]

    def settle(self, **verdicts: list[int]) -> None:
        if not self.connection.status.stopped:  # Otherwise this is a forked child, or `close` has returned the items.
            self.connection.deliver(self._settlement(**verdicts))

    def acknowledge(self, ids: list[int]) -> None:
        """Does not wait, unless nothing would send the acknowledgement before this process ends."""
        if self.connection.writes_through:
            self.settle(ack=ids)
        elif not self.connection.status.stopped:
            self.connection.carry(self._settlement(ack=ids), wait=False)

    def consumed(self, call: Call) -> None:
        self._consumed[call] = call.result["items"]
        (self.connection.post_soon if self.is_hasty else self.connection.post)(self._send_consumed)

    def _send_consumed(self) -> None:
        """Runs on the I/O thread. What the consumer wrote goes first, as it would before any call."""
        if ids := [item for call in list(self._consumed) for item in self._consumed.pop(call, ())]:
            self.connection.send_backlog()
            self.connection.submit(self._settlement(ack=ids))

    def failed(self, call: Call) -> None:
        """Items that break a user's collate function use up a delivery. Others, as when a device is full, do not."""
        if call.error is not None:
            self.connection.post(self._send_consumed)
        else:
            verdict = "fail" if isinstance(call, _Get) and call.broke_collate else "unused"
            self.connection.post(self._settlement(**{verdict: call.result["items"]}))

    def give_back(self, in_hand: Call | None, consumed: bool) -> Call:
        items = {"ack" if consumed else "fail": in_hand.result["items"]} if in_hand else {}
        last = self._settlement(**items, leave=True)
        self.connection.post(self._send_consumed)
        self.connection.post(last)
        return last

    def _settlement(self, **verdicts: Any) -> Call:
        header = {"op": "queue.settle", "name": self.state.name, "consumer": self._header["consumer"], **verdicts}
        return Call(header, lane=CHORE)
