"""What a process keeps for one queue, and how the items that it is given become batches and are acknowledged."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Literal

from tensorbroker._errors import Error
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.device import Staged
from tensorbroker.client.prefetch import Source
from tensorbroker.client.queue.collate import revive_arrays, stack
from tensorbroker.client.registry import ResourceState, settings_in
from tensorbroker.protocol import Call, Settings, integer
from tensorbroker.wire import Header, codec

Collate = Literal["stack", "list"] | Callable[[list[Any]], Any]


class QueueState(ResourceState):
    """Any thread may take from the buffers and the deques, since each step is atomic."""

    kind = "queue"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection.registry, name)
        self._connection = connection
        self.reservations = Buffers(keep=4)
        # For each device, these are the items that an interrupted `pop` may have acknowledged, with their ids.
        self.interrupted: defaultdict[str, deque[tuple[Any, list[int]]]] = defaultdict(deque)

    def removed(self) -> None:
        super().removed()
        self.reservations = Buffers(keep=4)

    def open(self, address: Header, deadline: float | None) -> Settings:
        return settings_in(self._connection.run(self.opening(address, deadline)))

    def attach(self, address: Header, deadline: float | None) -> Settings:
        """The queue's settings, which the client needs in order to create it again should the broker restart."""
        return self.settings or self.open(address, deadline)


class ItemSource(Source[Any]):
    """`consumer` tells an iterator's items from those of the client's other iterators."""

    state: QueueState

    def __init__(
        self, connection: Connection, address: Header, count: int, collate: Collate, device: Any, consumer: int | None
    ) -> None:
        self.connection = self.carrier = connection
        self.state, self._address, self._collate = connection.resource(QueueState, address["name"]), address, collate
        self._header = {"op": "queue.get", **address, "count": integer("the batch size", count), "consumer": consumer}
        self._delivery, self._moves = connection.delivery(device), device is not None
        self._buffers = Buffers(keep=32)

    def is_slow(self, call: Call) -> bool:
        return self._delivery.slow or self._collate != "list"

    def advance(self, deadline: float | None) -> None:
        self.state.attach(self._address, deadline)

    def request(self) -> Call:
        call = Call(self._header)
        call.on_orphan = lambda call: self.connection.submit(self._settlement(unused=call.result["items"]))
        return call

    def prepare(self, call: Call) -> Staged[Any]:
        values, limits = call.received, self.connection.status.limits
        if self._collate == "stack":
            return self._delivery.stage(functools.partial(stack, values, limits, self._buffers))
        if not callable(self._collate):
            return self._delivery.stage(lambda revive: [codec.decode(value, limits, revive) for value in values])
        batch = self._collate([self.connection.decode(value) for value in values])
        return self._delivery.stage(functools.partial(revive_arrays, batch)) if self._moves else Staged(batch)

    def take_one(self, deadline: float | None) -> tuple[Any, list[int]]:
        """One item, with its id."""
        (item,), call = self.take(deadline)
        return item, call.result["items"]

    def settle(self, **verdicts: list[int]) -> None:
        if not self.connection.status.stopped:  # Otherwise this is a forked child, or `close` has returned the items.
            self.connection.deliver(self._settlement(**verdicts))

    def consumed(self, call: Call) -> None:
        self.connection.post(self._settlement(ack=call.result["items"]))

    def failed(self, call: Call, error: Exception) -> None:
        """Items that break a user's collate function use up a delivery. Those that the client cannot present do not."""
        if call.error is None:
            verdict = "unused" if isinstance(error, Error) else "fail"
            self.connection.post(self._settlement(**{verdict: call.result["items"]}))

    def closed(self, in_hand: Call | None, consumed: bool) -> Call:
        items = {"ack" if consumed else "fail": in_hand.result["items"]} if in_hand else {}
        last = self._settlement(**items, leave=True)
        self.connection.post(last)
        return last

    def _settlement(self, **verdicts: Any) -> Call:
        return Call({"op": "queue.settle", "name": self.state.name, "consumer": self._header["consumer"], **verdicts})
