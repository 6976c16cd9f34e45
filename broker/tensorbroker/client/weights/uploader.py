"""Gets a snapshot of some weights to the broker: at once or in the background, and whole or as a delta."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from tensorbroker._errors import Error, Finished, Invalid, LimitExceeded, Timeout, log, quote
from tensorbroker.client.background import BackgroundWriter
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.weights.own_copy import Received, stamp_of
from tensorbroker.protocol import GRACE, WRITE, Call, revisions
from tensorbroker.wire import CHUNK, Header, Value, delta

_REFUSALS = Invalid, LimitExceeded  # After these a delta was not applied, and the whole version is sent.


class Uploader(BackgroundWriter):
    """Sends large versions after `publish` has returned. A caller who has the turn adds one for the I/O thread.

    One is on its way and one may wait, which a newer one replaces. So a slow link costs the learner two snapshots
    between publishes and never a pause, and the broker always gets the newest in the end. A delta is made only as its
    version sets out, against the last one that the broker took.
    """

    slow = True

    def __init__(self, connection: Connection, state: ResourceState, learn: Callable[[Header], None]) -> None:
        """`learn` gets the broker's notice of each version that it took."""
        super().__init__(state.keep)
        self.base: Received | None = None  # The broker took this snapshot last, if it was published with `delta`.
        self.buffers = Buffers(keep=1)  # The base before that one leaves its memory to the next snapshot.
        self._connection, self._name, self._learn = connection, state.name, learn
        self._claiming = threading.RLock()  # It is held from the claim of a version's number until that is added.
        self._waiting: deque[tuple[Call, int, bool]] = deque(maxlen=1)
        self._newest = self._last_removal = 0

    @property
    def pending(self) -> int | None:
        """The newest version that the broker has yet to get."""
        return None if self.is_idle else self._newest

    def publish(self, values: list[Value], version: int | None, as_delta: bool, deadline: float | None) -> int:
        """Returns the version's number. It empties `values`, so that a snapshot is freed as soon as it has gone."""
        connection, header = self._connection, {"op": "weights.publish", "name": self._name, "version": version}
        as_delta = as_delta and connection.supports(revisions.DELTAS, deadline)
        if self.is_idle and sum(value.size for value in values if as_delta or not value.segment) <= CHUNK:
            whole = Call(header, values[:], deadline)
            whole.on_done = functools.partial(self._published, values[:] if as_delta else ())
            values.clear()
            if as_delta and (short := self._shortened(whole)):
                short.on_done = whole.on_done
                with contextlib.suppress(*_REFUSALS):
                    return stamp_of(connection.run(short).result)[1]
            return stamp_of(connection.run(whole).result)[1]
        with self._turn(deadline):
            fields = {"op": "weights.claim", "pending": self.pending, "size": sum(value.size for value in values)}
            claim = connection.call(header | fields, (), deadline)
            version = int(claim.result["version"])
            self._add(Call(header | {"version": version, "claimed": True}, values[:], lane=WRITE), claim, as_delta)
            values.clear()
        return version

    def forget_base(self) -> None:
        self.buffers, self.base = Buffers(keep=1), None

    def hurry(self) -> None:
        self._connection.post(self._send)

    def removed(self, removals: int) -> None:
        """The broker hears of the withdrawal before it gets any chunk that it asks for from now on."""
        self._last_removal = removals
        for call in list(self.in_flight):
            self._connection.withdraw(call, self._outdated())

    @contextlib.contextmanager
    def _turn(self, deadline: float | None) -> Iterator[None]:
        seconds = -1 if deadline is None else min(max(deadline - time.monotonic(), 0) + GRACE, threading.TIMEOUT_MAX)
        try:
            if not self._claiming.acquire(timeout=seconds):
                raise Timeout(f"another thread is still publishing weights {quote(self._name)}")
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # This thread does not hold it, after a timeout or a Ctrl-C.
                self._claiming.release()

    def _add(self, call: Call, claim: Call, as_delta: bool) -> None:
        connection, call.removals = self._connection, claim.removals
        with self.adding:
            connection.require_open()
            count, self._newest = self.queued + 1, call.header["version"]
            try:
                self._waiting.append((call, count, as_delta))
            finally:
                self.queued = count
                self.hurry()
            if connection.status.stopped:  # A signal handler has closed the client just now.
                connection.require_open()
        if connection.writes_through:
            connection.flush(self, None)

    def _shortened(self, whole: Call) -> Call | None:
        """The same call with a delta for its tree, if that is worth it. Any thread may make this slow call."""
        base, values = self.base, whole.values
        changes = delta.encode(base.tree, values[0], self._connection.status.limits) if base and values else None
        if base is None or changes is None:
            return None
        return Call(whole.header | {"base": base.stamp}, [changes, values[1]], whole.deadline, whole.lane)

    def _encode(self, whole: Call) -> None:
        """Runs on a thread of its own, so that neither the learner nor its other calls wait for it."""
        short = None
        try:
            short = self._shortened(whole)
        except Exception as error:  # There may be no memory for it.
            log.warning("a version of weights %s is sent whole, since its delta failed: %r", quote(self._name), error)
        self._connection.post(functools.partial(self._submit, whole, short))

    # Everything below runs on the I/O thread.

    def _send(self) -> None:
        if self.in_flight:
            self._connection.expedite(self.in_flight[0])
        if self.in_flight or not self._waiting or self._connection.status.stopped:
            return
        call, count, as_delta = self._waiting.pop()
        call.on_done = functools.partial(self._finished, count, call.values if as_delta else ())
        self.in_flight.append(call)
        if call.removals < self._last_removal:  # The version got its number in a run that is over.
            call.finish(self._outdated())
        elif as_delta and self.base is not None:
            try:
                threading.Thread(target=self._encode, args=[call], name="tensorbroker-delta", daemon=True).start()
            except RuntimeError:  # An interpreter that is exiting starts no threads.
                self._encode(call)
        else:
            self._submit(call, None)

    def _submit(self, whole: Call, short: Call | None) -> None:
        if whole.done:
            return
        if short is not None:
            short.on_done = functools.partial(self._delta_answered, whole)
            self.in_flight.appendleft(short)
        self._connection.submit(short or whole)

    def _delta_answered(self, whole: Call, short: Call) -> None:
        self.in_flight.remove(short)
        if isinstance(short.error, _REFUSALS):
            self._submit(whole, None)
        else:
            whole.result = short.result
            whole.finish(short.error)

    def _finished(self, count: int, snapshot: Sequence[Value], call: Call) -> None:
        self._published(snapshot, call)
        self.in_flight.clear()
        if call.error is not None:
            self.fail(call.error)
        self.answered = count
        self.progress.notify()
        self.hurry()

    def _published(self, snapshot: Sequence[Value], call: Call) -> None:
        """A version that was overtaken on its way is answered with the stamp of another."""
        call.on_done = None
        if call.error is None:
            stamp = stamp_of(call.result)
            if snapshot and call.header["version"] in (None, stamp[1]):
                self.base = Received(stamp, *snapshot)
            elif self.base is not None:
                self.forget_base()
            self._learn(call.result)

    def _outdated(self) -> Error:
        return Finished(f"weights {quote(self._name)} were removed while this version was on its way")
