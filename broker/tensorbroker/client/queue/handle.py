"""The handle of a queue."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.handle import Handle, declare
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.prefetch import Batches
from tensorbroker.client.queue.reservation import Reservation
from tensorbroker.client.queue.source import Collate, ItemSource, QueueState
from tensorbroker.protocol import Settings, integer, number

_consumers = itertools.count(1)


class Queue(Handle):
    """Items from many producers to many consumers, each delivered until it is acknowledged. Made by `client.queue`.

    with queue.batches(16) as batches:
        for batch in batches:  # Each is acknowledged when the next is asked for.
            train(batch)
    """

    _kind = "queue"

    def __init__(self, connector: Connector, name: str, passed: Settings) -> None:
        super().__init__(connector, name)
        self._address = declare(connector, QueueState, name, passed)
        self._put = self._header("put")

    def put(self, tree: Any, *, version: int | None = None, wait: bool = True, timeout: float | None = None) -> None:
        """Returns once the broker has admitted a copy. `version` is that of the weights that made it.

        With `wait=False` the copy goes in the background, and a failure is raised by a later call on this queue.
        """
        state = self._connector.connection.resource(QueueState, self.name)
        deadline = None if timeout is None else deadline_of(timeout)
        version = None if version is None else _version(version)
        settings = state.settings or state.open(self._address, deadline)
        if wait:
            state.puts.put(self._put, tree, version, deadline)
        else:
            state.puts.put_later(self._put, tree, version, settings, deadline)

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the broker has admitted all of this client's background puts."""
        self._local().puts.catch_up(deadline_of(timeout))

    def finish(self, *, timeout: float | None = None) -> None:
        """Flushes, and then ends this queue alone: its producers get `Finished`, and its consumers drain it."""
        deadline = deadline_of(timeout)
        self._local().puts.catch_up(deadline)
        self._call("finish", deadline)

    @contextlib.contextmanager
    def reserve(self, like: Any, *, version: int | None = None, timeout: float | None = None) -> Iterator[Any]:
        """Yields a tree shaped like `like`, in a recycled buffer, to fill in place. A clean exit puts it.

        It starts with whatever the buffer last held, and must not be written to after the block.
        """
        state, deadline, version = self._local(), deadline_of(timeout), _version(version)
        max_bytes = state.attach(self._address, deadline)["max_bytes"]
        reservation = Reservation(self._connector.connection, state.reservations, like, max_bytes, deadline)
        yield reservation.out
        value, deadline = reservation.seal(), deadline_of(timeout)
        state.puts.catch_up(deadline)
        self._call("put", deadline, [value], version=version)

    @contextlib.contextmanager
    def get(self, *, device: Any = None, timeout: float | None = None) -> Iterator[Any]:
        """Yields the next item. A clean exit acknowledges it; otherwise it is delivered again."""
        source = self._single(device)
        item, ids = source.take_one(deadline_of(timeout))
        verdict = {"fail": ids}
        try:
            yield item
            verdict = {"ack": ids}
            source.acknowledge(ids)
        except BaseException:  # Ctrl-C may also have come before the acknowledgement went.
            source.settle(**verdict)
            raise

    def pop(self, *, device: Any = None, timeout: float | None = None) -> Any:
        """The next item, acknowledged at once."""
        source, deadline = self._single(device), deadline_of(timeout)
        interrupted = source.state.interrupted[str(device)]
        taken = None
        if interrupted:
            with contextlib.suppress(IndexError):  # Another thread has taken it.
                taken = interrupted.popleft()
        taken = taken or source.take_one(deadline)
        try:
            source.acknowledge(taken[1])
        except BaseException:  # Ctrl-C may have come after the acknowledgement went, so the next call returns the item.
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
        max_wait: float | None = None,
        timeout: float | None = None,
    ) -> Batches[Any]:
        """Whole batches until `finish()` has drained the queue. Each is acknowledged when the next is asked for.

        With `max_wait`, a consumer that is waiting gets a short batch once an item has been ready for so many seconds.
        """
        if not callable(collate) and collate not in ("stack", "list"):
            raise Invalid(f"collate must be 'stack', 'list' or a function, not {quote(collate)}")
        consumer = next(_consumers)
        max_wait = None if max_wait is None else number("max_wait", max_wait)
        make = functools.partial(self._source, batch_size, collate, device, consumer, max_wait, prefetch)
        return Batches(self._connector, make, prefetch, timeout)

    def __len__(self) -> int:
        """The items that are not acknowledged yet, whether or not a consumer holds them."""
        self._connector.connection.catch_up(None)
        self._local().puts.raise_failure()
        return int(self._call("len", None).result["len"])

    def _open(self, deadline: float | None) -> Settings:
        return self._local().open(self._address, deadline)

    def _local(self) -> QueueState:
        return self._connector.connection.resource(QueueState, self.name)

    def _single(self, device: Any) -> ItemSource:
        """The source of `get` and `pop`. The one for the host is kept, since those come in loops."""
        if device is not None:
            return self._source(1, "list", device, None)
        sources, key = self._local().singles, self._address["settings"]
        return sources.get(key) or sources.setdefault(key, self._source(1, "list", None, None))

    def _source(
        self,
        count: int,
        collate: Collate,
        device: Any,
        consumer: int | None,
        max_wait: float | None = None,
        prefetch: int | None = None,
    ) -> ItemSource:
        fields = {"count": integer("the batch size", count), "consumer": consumer, "max_wait": max_wait}
        return ItemSource(self._connector.connection, self._address, fields, collate, device, prefetch)


def _version(version: int | None) -> int | None:
    return None if version is None else integer("version", version, least=0)
