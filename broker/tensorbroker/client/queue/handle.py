"""The handle of a queue."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.device import Staged
from tensorbroker.client.handle import Handle
from tensorbroker.client.options import deadline_of
from tensorbroker.client.prefetch import Batches, Source
from tensorbroker.client.queue import collate as collating
from tensorbroker.client.queue.reservation import Reservation
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import integer
from tensorbroker.wire import codec

Collate = Literal["stack", "list"] | Callable[[list[Any]], Any]

_consumers = itertools.count(1)


class Queue(Handle):
    """Items from many producers to many consumers, each delivered until it is acknowledged. Made by `client.queue`.

    for batch in queue.batches(16):  # acknowledged when the next is asked for
        train(batch)
    """

    _kind = "queue"

    def put(self, tree: Any, *, version: int | None = None, timeout: float | None = None) -> None:
        """Returns once the broker has admitted a copy. `version` is that of the weights that made it."""
        deadline, version = deadline_of(timeout), _version(version)
        self._attach(deadline)
        self._call("put", deadline, [self._connector.connection.encode(tree, deadline)], version=version)

    @contextlib.contextmanager
    def reserve(self, like: Any, *, version: int | None = None, timeout: float | None = None) -> Iterator[Any]:
        """Yields a tree shaped like `like`, in a recycled buffer, to fill in place. A clean exit puts it.

        It starts with whatever the buffer last held, and must not be written to after the block.
        """
        connection, deadline, version = self._connector.connection, deadline_of(timeout), _version(version)
        max_bytes = self._attach(deadline)["max_bytes"]
        reservation = Reservation(connection, like, max_bytes, deadline)
        yield reservation.out
        self._call("put", deadline_of(timeout), [reservation.seal()], version=version)

    @contextlib.contextmanager
    def get(self, *, device: Any = None, timeout: float | None = None) -> Iterator[Any]:
        """Yields the next item. A clean exit acknowledges it; otherwise it is delivered again."""
        source = _Items(self, 1, "list", device, None, self._connector.connection)
        data, items = source.take(deadline_of(timeout))
        try:
            yield data
        except BaseException:
            source.settle(fail=items)
            raise
        source.settle(ack=items)

    def pop(self, *, device: Any = None, timeout: float | None = None) -> Any:
        """The next item, acknowledged at once."""
        connection, deadline = self._connector.connection, deadline_of(timeout)
        source = _Items(self, 1, "list", device, None, connection)
        interrupted = connection.state(("popped", self.name, str(device)), deque[tuple[Any, list[int]]])
        try:
            taken = interrupted.popleft()
        except IndexError:
            taken = None
        taken = taken or source.take(deadline)
        try:
            source.settle(ack=taken[1])
        except BaseException:  # Ctrl-C, perhaps after the acknowledgement has gone: the next call returns this item
            interrupted.appendleft(taken)
            raise
        return taken[0]

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        collate: Collate = "stack",
        device: Any = None,
        timeout: float | None = None,
    ) -> Batches[Any]:
        """Whole batches until `finish()` has drained the queue. Each is acknowledged when the next is asked for."""
        if not callable(collate) and collate not in ("stack", "list"):
            raise Invalid(f"collate must be 'stack', 'list' or a function, not {quote(collate)}")
        source = functools.partial(_Items, self, batch_size, collate, device, next(_consumers))
        return Batches(self._connector, source, prefetch, timeout)

    def __len__(self) -> int:
        """The items that are not acknowledged yet, leased or not."""
        return int(self._call("len", None).result["len"])


class _Items(Source[Any]):
    def __init__(
        self, queue: Queue, batch_size: int, collate: Collate, device: Any, consumer: int | None, connection: Connection
    ) -> None:
        self.key = "queue", queue.name
        self._queue, self._collate, self._connection = queue, collate, connection
        self._header = queue._header("get", count=integer("the batch size", batch_size), consumer=consumer)
        self._delivery, self._moves = connection.delivery(device), device is not None
        self._buffers = Buffers(keep=32)

    def is_slow(self, call: Call) -> bool:
        return self._delivery.slow or self._collate != "list"

    def advance(self, deadline: float | None) -> None:
        self._queue._attach(deadline)

    def request(self) -> Call:
        call = Call(self._header)
        call.on_orphan = lambda call: self._connection.io.submit(self.settlement(unused=call.result["items"]))
        return call

    def prepare(self, call: Call) -> Staged[Any]:
        values, limits = call.received, self._connection.io.session.limits
        if self._collate == "stack":
            return self._delivery.stage(functools.partial(collating.stack, values, limits, self._buffers))
        if not callable(self._collate):
            return self._delivery.stage(lambda revive: [codec.decode(value, limits, revive) for value in values])
        batch = self._collate([self._connection.decode(value) for value in values])
        return self._delivery.stage(functools.partial(collating.revive_arrays, batch)) if self._moves else Staged(batch)

    def take(self, deadline: float | None) -> tuple[Any, list[int]]:
        """One item, outside any iterator, with its id."""
        self.advance(deadline)
        call = self.request()
        call.deadline = deadline
        try:
            return self.prepare(self._connection.run(call)).claim()[0], call.result["items"]
        except BaseException:
            self._connection.abandon(call)
            raise

    def settle(self, **verdicts: list[int]) -> None:
        if self._connection.io.stopped is None:  # else this is a forked child, or `close` has returned the items
            self._connection.deliver(self.settlement(**verdicts))

    def consumed(self, call: Call) -> None:
        self._connection.io.post(self.settlement(ack=call.result["items"]))

    def failed(self, call: Call, error: Exception) -> None:
        """Items that break a user's collate function use up a delivery. Those that we cannot present do not."""
        if call.error is None:
            verdict = "unused" if isinstance(error, Error) else "fail"
            self._connection.io.post(self.settlement(**{verdict: call.result["items"]}))

    def closed(self, in_hand: Call | None, consumed: bool) -> Call:
        items = {"ack" if consumed else "fail": in_hand.result["items"]} if in_hand else {}
        last = self.settlement(**items, leave=True)
        self._connection.io.post(last)
        return last

    def settlement(self, **verdicts: Any) -> Call:
        return Call({"op": "queue.settle", "name": self._queue.name, "consumer": self._header["consumer"], **verdicts})


def _version(version: int | None) -> int | None:
    return None if version is None else integer("version", version, least=0)
