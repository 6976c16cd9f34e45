"""The caller's side of one process's link: making a call, waiting for it, and copying values out for it."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from tensorbroker._errors import Error, Timeout, Unavailable
from tensorbroker.client.background import Background
from tensorbroker.client.borrower import Borrower
from tensorbroker.client.device import Delivery, delivery_to, resolve
from tensorbroker.client.io_thread import IoThread
from tensorbroker.client.options import Options
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.heartbeat import GRACE
from tensorbroker.shm.pool import SHARED
from tensorbroker.wire import codec
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.value import Value, fill, snapshot

log = logging.getLogger("tensorbroker")

T = TypeVar("T")

_SLICE = 0.5  # Windows delivers Ctrl-C only between waits


class Connection:
    def __init__(self, options: Options) -> None:
        self.io = IoThread(options)
        self.revive: codec.Revive = codec.as_numpy if options.numpy else codec.as_sent
        self._on_host = Delivery(self.revive)
        self.borrower = Borrower(self)
        self.closing = False
        self.batchers: list[Background] = []
        self.streams: weakref.WeakSet[Any] = weakref.WeakSet()  # of the iterators
        self._state: dict[Hashable, Any] = {}

    def state(self, key: Hashable, make: Callable[[], T]) -> T:
        """What the handles of this process share under `key`. The handles themselves hold nothing."""
        found: T | None = self._state.get(key)
        return self._state.setdefault(key, make()) if found is None else found

    def connected(self, deadline: float | None) -> Limits:
        """The broker's limits. Only a client that has never reached its broker waits here."""
        io = self.io
        if io.epoch is None:
            started = time.monotonic()
            while not io.changed.wait(lambda: io.epoch or io.refusal or io.stopped, _SLICE / 10):
                now = time.monotonic()
                if now - started > io.heartbeat.patience:
                    raise Unavailable(io.describe_silence())
                if deadline is not None and now > deadline and io.heartbeat.silence(now) > GRACE:
                    raise Timeout(io.describe_silence())
            if io.epoch is None:
                raise _fresh(io.stopped or io.refusal or Error())
        return io.session.limits

    def call(self, header: Header, values: Sequence[Value] = (), deadline: float | None = None) -> Call:
        return self.run(Call(header, values, deadline))

    def run(self, call: Call) -> Call:
        """Sends a call and waits for its reply. An interrupt withdraws it."""
        try:
            if not call.done:
                self.io.post(call)
            if self.io.stopped or not call.wait(_SLICE):
                self.wait(call.wait, lambda: call, None)
        except BaseException:
            self.abandon(call)
            raise
        if call.error is not None:
            raise _fresh(call.error)
        return call

    def abandon(self, call: Call) -> None:
        self.io.post(lambda: self.io.session.abandon(call, Error("cancelled")))

    def wait(self, step: Callable[[float], bool], blocker: Callable[[], Call | None], deadline: float | None) -> None:
        """Repeats `step(seconds)` until it is true, saying now and then what the `blocker` is waiting for."""
        started = time.monotonic()
        pause = self.io.heartbeat.lease / 3
        next_report, deadline = started + pause, math.inf if deadline is None else deadline
        while not step(0 if self.io.stopped else min(_SLICE, min(deadline, next_report) - time.monotonic())):
            if self.io.stopped:
                raise _fresh(self.io.stopped)
            self.io.ring()
            if (now := time.monotonic()) < min(deadline, next_report):
                continue
            answer = self._explain(blocker)
            why = str(answer.error) if answer.error else answer.result.get("why")
            if step(0):
                return
            if why is not None and now >= deadline:
                raise Timeout(why)
            if why is not None:
                log.warning("waiting for %.0f s: %s", now - started, why)
            if now >= next_report:
                pause = min(2 * pause, 300)
                next_report = now + pause
            step(0.001)  # nothing holds it up at the broker, so it is on its way

    def _explain(self, blocker: Callable[[], Call | None]) -> Call:
        question = Call({"op": "broker.explain", "request": 0}, deadline=time.monotonic())

        def ask() -> None:
            question.header["request"] = call.id if (call := blocker()) else 0
            self.io.submit(question)

        self.io.post(ask)
        while not question.wait(_SLICE) and not self.io.stopped:
            pass
        question.error = question.error or self.io.stopped
        return question

    def settle(self, batcher: Background, condition: Callable[[], bool], deadline: float | None) -> None:
        """Waits until a pipeline has come far enough, and raises its failure if it has one."""
        if not condition():
            batcher.hurry()
            self.wait(lambda seconds: batcher.progress.wait(condition, seconds), batcher.blocker, deadline)
        batcher.raise_failure()

    def flush(self, batcher: Background, deadline: float | None) -> None:
        self.settle(batcher, batcher.flushed(), deadline)

    def catch_up(self, *, weights: bool = False) -> None:
        """Waits for the pipelined writes that nothing holds up, so that what follows sees them.

        Weights may take long to send, so they are waited for only by what would otherwise lose or revive them.
        """
        for batcher in [batcher for batcher in self.batchers if weights or batcher.table is not None]:
            flushed = batcher.flushed()
            while not (flushed() or self.io.stopped):
                batcher.hurry()
                answer = self._explain(batcher.blocker)
                if answer.error or answer.result["parked"]:
                    break
                batcher.progress.wait(flushed, 0.05)

    def deliver(self, call: Call) -> None:
        """Sends a call that is never withdrawn, and waits for it only while the broker is answering."""
        self.io.post(call)
        while not (call.wait(_SLICE) or self.io.stopped or self._explain(lambda: call).error):
            pass

    def encode(self, tree: Any, deadline: float | None, *, tie: bool = False, cast: str | None = None) -> Value:
        flat = codec.Flat(tree, self.connected(deadline), tie=tie, cast=cast)
        return self.snapshot(flat.data, flat.layout.size, flat.arrays)

    def decode(self, value: Value) -> Any:
        return codec.decode(value, self.io.session.limits, self.revive)

    def delivery(self, device: Any) -> Delivery:
        if device is None:
            return self._on_host
        found = resolve(device)
        return self.state(("device", found), lambda: delivery_to(found))

    def snapshot(self, layout: bytes, size: int, arrays: Sequence[Array]) -> Value:
        """The one copy of a caller's arrays: into a segment if they are large and there is one, else into frames."""
        value = self.borrower.take(size) if size >= SHARED else None
        if value is None:
            return Value(layout, size, snapshot(arrays))
        fill(value.frames[0], arrays)
        value.layout = layout
        return value


def _fresh(error: Error) -> Error:
    """A copy to raise. The original would gather a traceback, and through it keep the caller's buffers alive."""
    return type(error)(*error.args)
