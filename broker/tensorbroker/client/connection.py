"""One process's connection to one broker: all that a handle, or a resource's state, may ask of the layers below."""

import functools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from tensorbroker._errors import Error, Finished, Timeout, Unavailable, fresh, log
from tensorbroker.client.background import BackgroundWriter
from tensorbroker.client.borrower import Borrower
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.device import Delivery, delivery_to, resolve
from tensorbroker.client.io_thread import IoThread
from tensorbroker.client.options import Options, is_long_past
from tensorbroker.client.read_cache import ReadCache
from tensorbroker.client.registry import S
from tensorbroker.protocol import GRACE, QUEUED, Call
from tensorbroker.wire import CHUNK, SHARED, Array, Header, Limits, Value, codec
from tensorbroker.wire.form import Forms
from tensorbroker.wire.value import fill, snapshot

_SLICE = 0.5  # No wait is longer, because Windows delivers Ctrl-C only between waits.


class Carrier(Protocol):
    """What gets a call answered: a connection, or the sampler of a sharded table."""

    def post(self, call: Call, /) -> None: ...

    def abandon(self, call: Call, /) -> None: ...

    def explain(self, call: Call, /) -> str | None: ...

    def is_answering(self) -> bool: ...


class Connection:
    """Any thread may call these methods. They wait on the caller's thread, and the I/O thread has the session."""

    def __init__(self, options: Options) -> None:
        self._io = io = IoThread(options)
        self._borrower = Borrower(io, self.run)
        self.revive: codec.Revive = codec.as_numpy if options.numpy else codec.as_sent
        self._deliveries: dict[Any, Delivery] = {None: Delivery(self.revive)}
        self.options, self.status, self.registry = options, io.status, io.registry
        self.forms = Forms()
        self.lacked = io.session.lacked
        self.sealed = False  # It takes no more background writes, since `close` has begun to flush them.
        self.closing = False
        self.writes_through = False  # Nothing will close it at exit, so each write waits for its acknowledgement.
        self.prefetchers: weakref.WeakSet[Any] = weakref.WeakSet()  # These close with the connection.
        self.streams: weakref.WeakSet[Call] = weakref.WeakSet()  # Their replies come as their callers ask for them.
        self.post, self.abandon, self.report_load, self.probe = io.post, io.abandon, io.report_load, io.probe
        self.post_soon, self.retract, self.carry, self.blame = io.post_soon, io.inbox.retract, io.carry, io.blame
        # Only functions that the I/O thread runs may use the rest.
        self.submit, self.expedite, self.later, self.send_backlog = io.submit, io.expedite, io.later, io.send_backlog
        self.listen, self.backlog, self.withdraw = io.sub_socket.listen, io.backlog, io.session.abandon

    # Resources.

    def resource(self, state_class: type[S], name: str) -> S:
        """What this process keeps for a resource. Handles ask at each call, so they hold nothing themselves."""
        return self.registry.kept.get((state_class.kind, name)) or self.registry.get(state_class, self, name)

    def writers(self, kind: str | None = None, name: str = "") -> list[BackgroundWriter]:
        return [writer for state in self.registry.states(kind, name) for writer in state.writers]

    def finish(self, deadline: float | None) -> None:
        self.catch_up(deadline, slow=True)
        self.call({"op": "namespace.finish"}, deadline=deadline)

    def remove(self, kind: str | None, name: str, deadline: float | None) -> None:
        """Deletes a resource, or with no `kind` resets the namespace."""
        self.catch_up(deadline, slow=kind in (None, "weights"))
        self.call(removal(kind, name), deadline=deadline)
        for writer in self.writers(kind, name):
            writer.forgive_finish()

    # Calls.

    def connected(self, deadline: float | None) -> Limits:
        """The broker's limits. Only a client that has never reached its broker waits here."""
        status = self.status
        if status.epoch is None:
            started = time.monotonic()
            while not status.changed.wait(lambda: status.epoch or status.refusal or status.stopped, _SLICE / 10):
                now = time.monotonic()
                if now - started > status.patience:
                    raise Unavailable(status.describe_silence())
                if deadline is not None and now > deadline and status.silence(now) > GRACE:
                    raise Timeout(status.describe_silence())
            if status.epoch is None:
                raise fresh(status.stopped or status.refusal or Error())
        return status.limits

    def supports(self, addition: str, deadline: float | None) -> bool:
        """Whether the broker, and any relay on the way, has an addition to the wire."""
        if self.status.epoch is None:
            self.connected(deadline)
        return addition not in self.lacked

    def is_answering(self) -> bool:
        return self.status.silent_since is None

    def call(self, header: Header, values: Sequence[Value] = (), deadline: float | None = None) -> Call:
        return self.run(Call(header, values, deadline))

    def run(self, call: Call, carrier: Carrier | None = None) -> Call:
        """Sends a call and waits for its reply. An interrupt withdraws the call."""
        via = carrier or self
        try:
            if via is self and not (call.done or call.on_done):
                self._io.carry(call, wait=True)
            elif not call.done:
                via.post(call)
            if not call.done and (self.status.stopped or not call.wait(_SLICE)):
                self.wait(call.wait, lambda: via.explain(call), None)
        except BaseException:
            via.abandon(call)
            raise
        if call.error is not None:
            raise fresh(call.error)
        return call

    def set_waiting(self, call: Call, waiting: bool) -> None:
        self.post(functools.partial(self._io.session.set_waiting, call, waiting))

    def ask_for_more(self, call: Call) -> None:
        """The caller has taken a chunk of a reply that `is_streaming`."""
        self.post(functools.partial(self._io.session.ask_for_more, call))

    def deliver(self, call: Call) -> None:
        """Sends a call that is never withdrawn, and waits for it only while the broker is answering."""
        self.post(call)
        while not (call.wait(_SLICE) or self.status.stopped or self._ask_about(call).error):
            pass

    def wait(self, step: Callable[[float], bool], explain: Callable[[], str | None], deadline: float | None) -> None:
        """Repeats `step(seconds)` until it is true. `explain` gives the reason for a timeout, and for the log."""
        started, pause, status = time.monotonic(), self.status.lease / 3, self.status
        next_report, deadline = started + pause, math.inf if deadline is None else deadline
        while not step(0 if status.stopped else min(_SLICE, min(deadline, next_report) - time.monotonic())):
            if status.stopped:
                raise fresh(status.stopped)
            self._io.inbox.waker.wake()  # An interrupt may have cut a `post` short.
            if (now := time.monotonic()) < min(deadline, next_report):
                continue
            why = explain()
            if step(0):
                return
            if why is not None and now >= deadline:
                raise Timeout(why)
            if why is not None:
                log.warning("waiting for %.0f s: %s", now - started, why)
            if now >= next_report:
                pause = min(2 * pause, 300)
                next_report = now + pause
            step(0.001)  # Nothing holds the call up at the broker, so its reply is on the way.

    def explain(self, waiting: Call | BackgroundWriter, deadline: float | None = None) -> str | None:
        """What the broker says that a call, or a writer's oldest one, is waiting for.

        Writes that nothing holds up may still take long, so a while after their `deadline` they have a reason too.
        """
        answer = self._ask_about(waiting)
        why = str(answer.error) if answer.error else answer.result.get("why")
        return why or (self._describe_draining() if is_long_past(deadline) else None)

    def _describe_draining(self) -> str:
        return f"this client's earlier writes are still on their way to the broker at {self.status.url}"

    def _ask_about(self, waiting: Call | BackgroundWriter) -> Call:
        question = Call({"op": "broker.explain"}, deadline=time.monotonic())

        def ask() -> None:  # The call has its id only once the I/O thread has come this far.
            call = waiting if isinstance(waiting, Call) else waiting.oldest_call()
            if call is not None:
                self.expedite(call)
            if call is not None and call.state is QUEUED and self._io.session.window.stalled:
                question.result = {"why": self._io.watchdog.describe_backlog(), "parked": True}
                question.finish()
            else:
                question.header["request"] = call.id if call else 0
                self.submit(question)

        self.post(ask)
        while not question.wait(_SLICE) and not self.status.stopped:
            pass
        question.error = question.error or self.status.stopped
        return question

    # Background writes.

    def require_open(self) -> None:
        if self.sealed or self.status.stopped:
            raise fresh(self.status.stopped or Error("the client is closed"))

    def wait_for(self, writer: BackgroundWriter, condition: Callable[[], bool], deadline: float | None) -> None:
        """Waits until a writer has come far enough, and raises its failure if it has one."""
        self.outwait(writer, condition, deadline)
        writer.raise_failure()

    def outwait(self, writer: BackgroundWriter, condition: Callable[[], bool], deadline: float | None) -> None:
        """Waits until a writer has come far enough, and leaves its failure to those who wrote."""
        if not condition():
            writer.hurry()
            step = functools.partial(writer.progress.wait, condition)
            self.wait(step, lambda: self.explain(writer, deadline), deadline)

    def send_lingering(self) -> None:
        """Sends the writes that linger for company, as a call would."""
        if self.backlog:
            self.post(self._io.send_backlog)

    def flush(self, writer: BackgroundWriter, deadline: float | None) -> None:
        self.wait_for(writer, writer.flushed(), deadline)

    def catch_up(self, deadline: float | None, *, slow: bool = False) -> None:
        """Waits for the background writes that nothing holds up, so that the next call sees them.

        Only a call that would otherwise lose or revive the `slow` ones, which are weights, waits for those too.
        """
        for writer in [writer for writer in self.writers() if not writer.is_idle and (slow or not writer.slow)]:
            flushed = writer.flushed()
            while not (flushed() or self.status.stopped):
                if is_long_past(deadline):
                    raise Timeout(self._describe_draining())
                writer.hurry()
                answer = self._ask_about(writer)
                if answer.error and self.status.silence(time.monotonic()) > GRACE:
                    return
                if answer.result.get("parked") or not isinstance(answer.error, Timeout | None):
                    break
                writer.progress.wait(flushed, 0.05)

    # Values.

    @property
    def maps_segments(self) -> bool:
        """Whether large values come through shared memory: the broker's, or for weights alone a relay's."""
        return self._io.shm.mappings is not None

    @property
    def read_cache(self) -> ReadCache | None:
        """What this client has read from stores, if it can see the broker's counters of their changes."""
        return None if self.status.stopped else self._io.shm.read_cache

    def borrow(self, size: int) -> Value | None:
        """A shared segment to fill, if the broker has one to lend."""
        return self._borrower.take(size)

    def snapshot(self, layout: bytes, size: int, arrays: Sequence[Array], buffers: Buffers | None = None) -> Value:
        """The one copy of a caller's arrays: if they are large, into a segment or any `buffers`, else into frames."""
        value = self._borrower.take(size) if size >= SHARED else None
        if value is None and buffers is not None and size > CHUNK:
            value = Value(layout, size, [buffers.take((size,), np.dtype(np.uint8))])
        if value is None:
            return Value(layout, size, snapshot(arrays))
        fill(value.frames[0], arrays)
        value.layout = layout
        return value

    def encode(self, tree: Any, deadline: float | None) -> Value:
        flat = codec.Flat(tree, self.connected(deadline))
        return self.snapshot(flat.data, flat.layout.size, flat.arrays)

    def encode_each(self, trees: Iterable[Any], deadline: float | None) -> list[Value]:
        """`encode` for trees whose like may come again and again."""
        limits, values = self.status.limits if self.status.epoch else self.connected(deadline), []
        last: Any = None
        for tree in trees:
            if type(tree) is np.ndarray and last and last[0] is tree.dtype and last[1] == tree.shape:
                values.append(Value(last[2], tree.nbytes, (tree.tobytes(),)))  # It is like the array before it.
                continue
            form, row = self.forms.pack(tree, limits)
            values.append(self.encode(tree, deadline) if form is None else form.value(row))
            last = (tree.dtype, tree.shape, form.data) if form and type(tree) is np.ndarray and tree.size else None
        return values

    def decode(self, value: Value) -> Any:
        return codec.decode(value, self.status.limits, self.revive)

    def delivery(self, device: Any) -> Delivery:
        """How results reach a device. The connection keeps one for each device that it is asked for."""
        found = None if device is None else resolve(device)
        return self._deliveries.get(found) or self._deliveries.setdefault(found, delivery_to(found))

    # The end.

    def close(self, timeout: float | None) -> None:
        """Flushes every writer, raises the first failure, and ends the I/O thread whatever happens."""
        if self.closing and self.status.stopped:
            return
        failures: list[Error] = []
        deadline = None if timeout is None else time.monotonic() + timeout
        self.sealed = True
        try:
            for writer in self.writers():
                writer.seal()
                try:
                    if not (failures and is_long_past(deadline)):
                        self._drain(writer, deadline)
                except Error as error:
                    failures.append(error)
        finally:
            self.closing, prefetchers = True, list(self.prefetchers)
            for prefetcher in prefetchers:
                prefetcher.close(consumed=False)
            self.post(self._io.leave)
            self._io.inbox.waker.wake()
            self._io.thread.join()
            for prefetcher in prefetchers:
                prefetcher.join()
        if failures:
            raise gravest(failures)

    def leave_when_flushed(self, then: Callable[[], None]) -> None:
        """Closes a connection that nobody holds any more. It runs on the I/O thread, and so it never waits."""
        if not all(writer.is_idle for writer in self.writers()):
            self.later(time.monotonic() + 0.1, lambda: self.leave_when_flushed(then))
            return
        for writer in self.writers():
            if writer.failure is not None and not isinstance(writer.failure, Finished):
                log.error("a client that was not closed lost some writes: %s", writer.failure)
        then()
        self._io.leave()

    def _drain(self, writer: BackgroundWriter, deadline: float | None) -> None:
        """Without a deadline, this goes on while the broker takes something within the connection's timeout."""
        progress = writer.answered, 0
        while True:
            try:
                return self.flush(writer, deadline or time.monotonic() + 1.5 * self.status.patience + 1)
            except Timeout:
                if deadline is not None:
                    raise
                before, progress = progress, (writer.answered, self._ask_about(writer).result.get("applied") or 0)
                if progress == before:
                    raise


def gravest(failures: Sequence[Error]) -> Error:
    """The first, except that an exit is silent about `Finished`, which therefore must not hide another."""
    return min(failures, key=lambda failure: isinstance(failure, Finished))


def removal(kind: str | None, name: str) -> Header:
    return {"op": "namespace.reset"} if kind is None else {"op": f"{kind}.delete", "name": name}
