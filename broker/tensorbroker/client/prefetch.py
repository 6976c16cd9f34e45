"""The iterator behind `replay.batches` and `queue.batches`: it keeps requests in flight ahead of its consumer."""

import abc
import functools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

from tensorbroker._errors import Error, Finished, Unavailable
from tensorbroker.client.condition import Condition
from tensorbroker.client.connection import Connection
from tensorbroker.client.device import Staged
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of, seconds
from tensorbroker.client.registry import Key
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import integer

T = TypeVar("T")


class Carrier(Protocol):
    """How an iterator's requests are served."""

    def post(self, call: Call) -> None: ...

    def abandon(self, call: Call) -> None: ...

    def wait(self, step: Callable[[float], bool], call: Call, deadline: float | None) -> None: ...

    def is_answering(self) -> bool: ...


class _OneBroker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def post(self, call: Call) -> None:
        self._connection.io.post(call)

    def abandon(self, call: Call) -> None:
        self._connection.abandon(call)

    def wait(self, step: Callable[[float], bool], call: Call, deadline: float | None) -> None:
        self._connection.wait(step, lambda: call, deadline)

    def is_answering(self) -> bool:
        return self._connection.io.heartbeat.silent_since is None


class Source(abc.ABC, Generic[T]):
    """Where an iterator's batches come from, in one process."""

    key: Key  # of the table or the queue

    @abc.abstractmethod
    def advance(self, deadline: float | None) -> None:
        """The consumer has asked for a batch."""

    @abc.abstractmethod
    def request(self) -> Call: ...

    @abc.abstractmethod
    def is_slow(self, call: Call) -> bool:
        """Whether preparing this reply takes long enough to be done on a thread, ahead of time."""

    @abc.abstractmethod
    def prepare(self, call: Call) -> Staged[T]: ...

    def carrier(self, connection: Connection) -> Carrier:
        return _OneBroker(connection)

    def consumed(self, call: Call) -> None:
        """The consumer is done with a batch."""

    def failed(self, call: Call, error: Exception) -> None:
        """A batch did not reach the consumer."""

    def closed(self, in_hand: Call | None, consumed: bool) -> Call | None:
        """This may run in a finalizer, so it only posts, and returns the call that it posted."""
        return None


class _Slot(Generic[T]):
    def __init__(self, call: Call) -> None:
        self.call = call
        self.ready = False  # for the consumer: prepared, or quick to prepare
        self.outcome: Staged[T] | Exception | None = None


class _Stream(Generic[T]):
    def __init__(self, connection: Connection, source: Source[T], prefetch: int) -> None:
        self.connection, self.source = connection, source
        self.lock = threading.Lock()
        self.closed = False
        self.worker: threading.Thread | None = None
        self._carrier, self._prefetch = source.carrier(connection), prefetch
        self._ahead: deque[_Slot[T]] = deque()
        self._in_hand: deque[Call] = deque()
        self._changed = Condition()
        self._work: queue.SimpleQueue[_Slot[T] | None] = queue.SimpleQueue()
        connection.streams.add(self)

    def next(self, deadline: float | None) -> T:
        self.source.advance(deadline)
        if self._in_hand:
            self.source.consumed(self._in_hand.popleft())
        if self._carrier.is_answering():  # an outage that is over is no news
            self._discard(Unavailable)
        slot = self._await_first(deadline)
        while slot.call.error is None and self.connection.io.registry.removed_since(self.source.key, slot.call.era):
            self._ahead.popleft()  # its items went with their table or queue
            slot = self._await_first(deadline)
        outcome = slot.outcome or self._prepare(slot.call)
        if isinstance(outcome, Exception):
            self.source.failed(self._ahead.popleft().call, outcome)
            self._discard(type(outcome))
            raise outcome
        batch = outcome.claim()
        self._top_up(self._prefetch + 1)
        self._in_hand.append(self._ahead.popleft().call)
        slot.call.received, slot.outcome = [], None
        return batch

    def close(self, consumed: bool = True) -> Call | None:
        """Only posts, since it is also the iterator's finalizer. Returns the last thing that the broker must do.

        The batch in hand is not `consumed` if an exception ends the iterator's block, or the client closes first.
        """
        if self.closed:
            return None
        self.closed = True
        for slot in reversed(list(self._ahead)):  # the last first, so that none is granted what another returns
            slot.call.on_orphan = None  # the source returns them all at once, in their order
            self._carrier.abandon(slot.call)
        self._work.put(None)
        self._changed.notify()
        return self.source.closed(self._in_hand.popleft() if self._in_hand else None, consumed)

    def ending(self) -> Exception:
        return Error("the client is closed") if self.connection.closing else StopIteration()

    def join(self) -> None:
        if self.worker is not None and self.worker is not threading.current_thread():
            self.worker.join()

    def _await_first(self, deadline: float | None) -> _Slot[T]:
        self._top_up(max(self._prefetch, 1))
        slot = self._ahead[0]
        if not slot.ready:
            if not slot.call.id:  # perhaps Ctrl-C came before it was posted
                self._carrier.post(slot.call)
            step = functools.partial(self._changed.wait, lambda: slot.ready or self.closed)
            self._carrier.wait(step, slot.call, deadline)
        if self.closed:
            raise self.ending()
        return slot

    def _discard(self, failure: type[Exception]) -> None:
        while self._ahead and isinstance(self._ahead[0].call.error, failure):
            self._ahead.popleft()

    def _top_up(self, depth: int) -> None:
        while len(self._ahead) < depth:
            slot = _Slot[T](self.source.request())
            slot.call.on_done = functools.partial(self._arrived, slot)
            slot.call.era = self.connection.io.session.era  # which stands for a round of shards, as it has no one reply
            self._ahead.append(slot)
            self._carrier.post(slot.call)
            if self.closed:  # by another thread, just now
                self._carrier.abandon(slot.call)

    def _arrived(self, slot: _Slot[T], call: Call) -> None:
        """Runs on the I/O thread."""
        call.on_done = None
        if call.error is not None or self.closed or not self.source.is_slow(call):
            slot.ready = True
            self._changed.notify()
            return
        self._work.put(slot)
        if self.worker is None:
            worker = threading.Thread(target=self._prepare_ahead, name="tensorbroker-prefetch", daemon=True)
            worker.start()
            self.worker = worker

    def _prepare(self, call: Call) -> Staged[T] | Exception:
        try:
            return type(call.error)(*call.error.args) if call.error else self.source.prepare(call)
        except Exception as error:
            return error

    def _prepare_ahead(self) -> None:
        while (slot := self._work.get()) is not None:
            if not self.closed:
                slot.outcome = self._prepare(slot.call)
            slot.ready = True
            del slot
            self._changed.notify()


class Batches(Generic[T]):
    """An iterator that survives a `Timeout` or a Ctrl-C, and stops at `finish()`. Dropping it closes it."""

    def __init__(
        self, connector: Connector, make: Callable[[Connection], Source[T]], prefetch: int, timeout: float | None
    ) -> None:
        self._connector, self._make = connector, make
        self._prefetch = integer("prefetch", prefetch, least=0)
        self._timeout = None if timeout is None else seconds(timeout)
        self._start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._stream.closed:
            raise self._stream.ending()
        if self._stream.connection is not self._connector.connection:  # this is a forked child
            self._start()
        stream = self._stream
        try:
            with stream.lock:
                return stream.next(deadline_of(self._timeout))
        except Finished:
            self.close()
            raise StopIteration from None

    def close(self) -> None:
        """Returns what was prefetched. For a queue, it acknowledges the batch in hand."""
        self._close(consumed=True)

    def _close(self, *, consumed: bool) -> None:
        stream, io = self._stream, self._stream.connection.io
        last = stream.close(consumed)
        if io.stopped is None:
            if last is not None:
                stream.connection.deliver(last)
            stream.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(consumed=kind is None)

    def _start(self) -> None:
        connection = self._connector.connection
        self._stream = _Stream(connection, self._make(connection), self._prefetch)
        weakref.finalize(self, self._stream.close).atexit = False
