"""The iterator behind `replay.batches` and `queue.batches`: it keeps requests in flight ahead of its consumer."""

import abc
import contextlib
import functools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from tensorbroker._errors import Error, Finished, Unavailable, fresh
from tensorbroker.client.condition import Condition
from tensorbroker.client.connection import Carrier, Connection
from tensorbroker.client.device import Staged
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of, seconds
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.shortcut import LONGEST_WAIT
from tensorbroker.protocol import NEW, PREFETCH, QUEUED, Call, integer

T = TypeVar("T")


class Source(abc.ABC, Generic[T]):
    """Where batches come from, in one process: a table or a queue."""

    connection: Connection
    carrier: Carrier
    state: ResourceState
    is_hasty = False
    """Whether the consumer leaves no time to overlap a request. It then gets several at once, as it runs out."""
    workers = 1
    """So many threads may prepare slow batches at once. Another starts only when batches wait for the first."""
    together = 1
    """So many batches are asked for at once, and one turn early, since a message costs more than a small batch."""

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

    def is_outdated(self, call: Call, deadline: float | None) -> bool:
        """Whether a batch that was fetched ahead must not be handed over any more."""
        return self.state.is_outdated(call)

    def asked_too_much(self, call: Call) -> bool:
        """Whether a call may have failed only because it was for several batches, which the next will not be."""
        return False

    def request_several(self, most: int) -> Call:
        """One call for as many batches as are ready, up to `most`."""
        raise NotImplementedError

    def split(self, call: Call) -> list[Call]:
        """The reply to such a call, as one for each batch."""
        raise NotImplementedError

    def set_waiting(self, call: Call, waiting: bool) -> None:
        """The consumer has begun to wait for this batch, or has given up."""

    def handing_over(self, call: Call) -> None:
        """The consumer is about to get a batch."""

    def consumed(self, call: Call) -> None:
        """The consumer is done with a batch."""

    def failed(self, call: Call) -> None:
        """A batch did not reach the consumer."""

    def give_back(self, in_hand: Call | None, consumed: bool) -> Call | None:
        """Gives back all that an iterator holds. A finalizer may run it, so it only posts a call, and returns that."""
        return None

    def take(self, deadline: float | None) -> tuple[T, Call]:
        """One batch, outside any iterator, with the call that brought it."""
        self.advance(deadline)
        call = self.request()
        call.deadline = deadline
        try:
            return self.prepare(self.connection.run(call, self.carrier)).claim(), call
        except BaseException:
            self.carrier.abandon(call)
            raise


class _Pending(Generic[T]):
    def __init__(self, call: Call, *, several: int = 0, ready: bool = False) -> None:
        self.call, self.several = call, several  # With `several`, the reply has to be split into up to so many batches.
        self.ready = ready  # The batch is prepared, or is quick enough for the consumer to prepare.
        self.outcome: Staged[T] | Exception | None = None
        self.in_hand = False  # The consumer has the batch.
        self.posted, self.withdrawn = ready, False


class _Prefetcher(Generic[T]):
    """An iterator's requests in one process. The consumer who holds `lock` owns the deque.

    The I/O thread, or for slow batches a worker, marks a request as ready. Any thread may close it.
    """

    def __init__(self, source: Source[T], prefetch: int) -> None:
        self.connection, self.lock = source.connection, threading.Lock()
        self.closed = False
        self._source, self._carrier, self._prefetch = source, source.carrier, prefetch
        self._ahead: deque[_Pending[T]] = deque()  # The first may be the batch in hand.
        self._changed = Condition()
        self._workers: list[threading.Thread] = []
        self._work: queue.SimpleQueue[_Pending[T] | None] = queue.SimpleQueue()
        self.connection.prefetchers.add(self)

    def next(self, deadline: float | None) -> tuple[_Pending[T], T]:
        """The next batch. It stays first in line, to come again, unless the caller marks it as in hand."""
        source = self._source
        source.advance(deadline)
        if self._ahead and self._ahead[0].in_hand:
            source.consumed(self._ahead[0].call)
            self._ahead.popleft()
        if self._carrier.is_answering():  # The consumer need not hear of an outage that is over.
            self._discard(Unavailable)
        first = self._await_first(deadline)
        while first.withdrawn or (
            source.asked_too_much(first.call) if first.call.error else source.is_outdated(first.call, deadline)
        ):
            self._withdraw(None, consumed=False)  # Later batches go back too, so that items keep their order.
            self._ahead.clear()
            first = self._await_first(deadline)
        first.outcome = outcome = first.outcome or self._prepare(first.call)
        if isinstance(outcome, Exception):
            first.outcome = None
            source.failed(first.call)
            self._ahead.popleft()
            self._discard(type(outcome))
            raise outcome
        source.handing_over(first.call)
        batch, first.call.received = outcome.claim(), []
        if not source.is_hasty:
            self._top_up(self._prefetch + 1)
        return first, batch

    def close(self, consumed: bool = True) -> Call | None:
        """Only posts, since it is also the iterator's finalizer. Returns the last call that the broker must answer.

        The batch in hand is not `consumed` if an exception ends the iterator's block, or the client closes first.
        """
        if self.closed:
            return None
        self.closed = True
        self._work.put(None)
        self._changed.notify()
        return self._withdraw(next((each.call for each in list(self._ahead) if each.in_hand), None), consumed)

    def _withdraw(self, in_hand: Call | None, consumed: bool) -> Call | None:
        pendings = list(self._ahead)
        for pending in pendings:  # The source returns all the items at once, in order.
            pending.withdrawn, pending.call.on_orphan = True, None
        for pending in reversed(pendings):
            self._carrier.abandon(pending.call)
        return self._source.give_back(in_hand, consumed)

    def forgive_finish(self) -> None:
        """The iterator's end tells the consumer that the run is over, so its writes to this resource need not."""
        for writer in self._source.state.writers:
            writer.forgive_finish()

    def ending(self) -> Exception:
        return Error("the client is closed") if self.connection.closing else StopIteration()

    def join(self) -> None:
        for worker in self._workers:
            if worker is not threading.current_thread():
                worker.join()

    def _await_first(self, deadline: float | None) -> _Pending[T]:
        if self._source.is_hasty and not self._ahead:
            self._fetch_several(wait=deadline is None or deadline - time.monotonic() > LONGEST_WAIT)
        self._top_up(1 if self._source.is_hasty else max(self._prefetch, 1))
        first = self._ahead[0]
        if not (first.ready or (first.several and first.call.done)):
            if first.call.state in (NEW, QUEUED):  # The window may hold it, until it is posted again.
                self._carrier.post(first.call)
            step = functools.partial(self._changed.wait, lambda: first.ready or self.closed)
            try:
                self._source.set_waiting(first.call, True)
                self.connection.wait(step, lambda: self._carrier.explain(first.call), deadline)
            except BaseException:
                self._source.set_waiting(first.call, False)
                raise
        if self.closed:
            raise self.ending()
        if first.several and first.call.error is None and not first.withdrawn:
            parts = [_Pending[T](call, ready=True) for call in self._source.split(first.call)]
            self._ahead = deque([*parts, *list(self._ahead)[1:]])
        return self._ahead[0]

    def _fetch_several(self, *, wait: bool) -> None:
        most = self._prefetch + 1
        pending = self._append(_Pending[T](self._source.request_several(most), several=most))
        try:
            self.connection.carry(pending.call, wait=wait)
        except BaseException:
            self._source.set_waiting(pending.call, False)
            raise
        pending.posted = True
        if self.closed:
            self._carrier.abandon(pending.call)

    def _discard(self, failure: type[Exception]) -> None:
        while self._ahead and isinstance(self._ahead[0].call.error, failure):
            self._ahead.popleft()

    def _top_up(self, depth: int) -> None:
        if self._ahead and not self._ahead[-1].posted:  # Ctrl-C came first. It must still go before any later one.
            self._post(self._ahead[-1])
        source, together = self._source, self._source.together
        coming = sum([pending.several or 1 for pending in self._ahead])
        wanted = depth if together == 1 else depth + 1  # One request must be at the broker while another is used up.
        for _ in range(coming, wanted, together):
            call = source.request() if together == 1 else source.request_several(together)
            call.lane = PREFETCH
            self._post(self._append(_Pending[T](call, several=0 if together == 1 else together)))

    def _append(self, pending: _Pending[T]) -> _Pending[T]:
        pending.call.on_done = functools.partial(self._arrived, pending)
        pending.call.removals = self._source.state.last_removal  # A round of shards has no one reply to set this.
        self._ahead.append(pending)
        return pending

    def _post(self, pending: _Pending[T]) -> None:
        self._carrier.post(pending.call)
        pending.posted = True
        if self.closed:  # Another thread closed the iterator just now.
            self._carrier.abandon(pending.call)

    def _arrived(self, pending: _Pending[T], call: Call) -> None:
        """Runs on the I/O thread."""
        call.on_done = None
        if call.error is not None or self.closed or pending.several or not self._source.is_slow(call):
            pending.ready = True
            self._changed.notify()
            return
        if not self._workers or (len(self._workers) < self._source.workers and not self._work.empty()):
            worker = threading.Thread(target=self._prepare_ahead, name="tensorbroker-prefetch", daemon=True)
            with contextlib.suppress(RuntimeError):  # The process is exiting, or has no thread to spare.
                worker.start()
                self._workers.append(worker)
        if self._workers:
            self._work.put(pending)
        else:  # The consumer prepares the batch.
            pending.ready = True
            self._changed.notify()

    def _prepare(self, call: Call) -> Staged[T] | Exception:
        try:
            return fresh(call.error) if call.error else self._source.prepare(call)
        except Exception as error:
            return error

    def _prepare_ahead(self) -> None:
        while (pending := self._work.get()) is not None:
            if not (self.closed or pending.withdrawn):
                pending.outcome = self._prepare(pending.call)
            pending.ready = True
            del pending
            self._changed.notify()
        self._work.put(None)  # This ends any other worker.


class Batches(Generic[T]):
    """An iterator that survives a `Timeout` or a Ctrl-C, and stops at `finish()`. Dropping it closes it."""

    def __init__(
        self, connector: Connector, make: Callable[[], Source[T]], prefetch: int, timeout: float | None
    ) -> None:
        self._connector, self._make = connector, make
        self._prefetch = integer("prefetch", prefetch, least=0)
        self._timeout = None if timeout is None else seconds(timeout)
        self._start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._prefetcher.closed:
            raise self._prefetcher.ending()
        if self._prefetcher.connection is not self._connector.connection:  # This is a forked child.
            self._start()
        prefetcher, deadline, pending = self._prefetcher, deadline_of(self._timeout), None
        try:
            with prefetcher.lock:
                pending, batch = prefetcher.next(deadline)
                pending.in_hand = True
        except Finished:
            prefetcher.forgive_finish()
            self.close()
            raise StopIteration from None
        except BaseException:  # Ctrl-C may have come as the lock was released, and then nobody has seen the batch.
            if pending is not None:
                pending.in_hand = False
            raise
        pending.outcome = None  # Nothing from here on may call or take long, or Ctrl-C could lose the batch.
        return batch

    def close(self) -> None:
        """Returns what was prefetched. For a queue, it acknowledges the batch in hand."""
        self._close(consumed=True)

    def _close(self, *, consumed: bool) -> None:
        prefetcher = self._prefetcher
        last = prefetcher.close(consumed)
        if not prefetcher.connection.status.stopped:
            if last is not None:
                prefetcher.connection.deliver(last)
            prefetcher.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(consumed=kind is None)

    def _start(self) -> None:
        self._prefetcher = _Prefetcher(self._make(), self._prefetch)
        weakref.finalize(self, self._prefetcher.close).atexit = False
