"""Joins background writes, such as inserts, priority updates and puts, into few messages.

A caller takes credit, appends a snapshot and goes on. The I/O thread keeps a few messages in flight, and joins all
that piles up behind them into the next one, since it is the cost of a message that bounds small inserts. After each
message it lingers for more writes, unless someone waits for them, or a call follows that they must go before.
"""

import abc
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorbroker._errors import Error, Finished, Unavailable
from tensorbroker.client.background import BackgroundWriter
from tensorbroker.client.connection import Connection
from tensorbroker.protocol import WRITE, Call
from tensorbroker.wire import CHUNK, Header, Value

WINDOW = 8 << 20  # Unacknowledged bytes at which the next write waits.
_IN_FLIGHT = 2
_MOST_IN_FLIGHT = 64  # This many may go when a call behind them forces the writes out.
ENTRY_OVERHEAD = 512


class Write(NamedTuple):
    header: Header  # Neighbours with the very same header object are joined, unless their data is a finished value.
    rows: int
    data: Any
    credit: int


class Batcher(BackgroundWriter, abc.ABC):
    """A queue of writes, counted in bytes of credit. Callers append under a lock, and the I/O thread empties it."""

    linger = 0.02  # Seconds.

    def __init__(self, connection: Connection, keep_owner: Callable[[], None]) -> None:
        super().__init__(keep_owner)
        self.partner: Batcher | None = None  # This batcher's writes must not overtake its partner's by lingering less.
        self._connection = connection
        self._queue: deque[tuple[Write, int]] = deque()
        self._ends: deque[int] = deque()  # For each call in flight, this is what `answered` will be after it.
        self._scheduled = False  # The I/O thread will look at the queue, so a caller need not wake it.
        self._urgent = False
        self._sent = -math.inf

    @property
    def message_bytes(self) -> int:
        return min(CHUNK, self._connection.status.limits.value_bytes)

    @property
    def has_unsent(self) -> bool:
        return bool(self._queue)

    def has_credit(self) -> bool:
        return self.queued - self.answered < WINDOW or self.failure is not None

    def add(self, writes: Sequence[Write]) -> None:
        """Queues all the writes, or if interrupted none."""
        if self.partner is not None and self.partner._queue:
            self.partner.hurry()
        connection = self._connection
        with self.adding:
            if connection.sealed or connection.status.stopped:
                connection.require_open()
            end, entries = self.queued, []
            for write in writes:
                end += write.credit + ENTRY_OVERHEAD
                entries.append((write, end))
            try:
                self._queue += entries
            finally:
                self.queued = end
            if connection.status.stopped:  # A signal handler has closed the client just now.
                connection.require_open()
        if not self._scheduled:
            try:
                self._scheduled = True
                self._connection.post(self._send_or_linger)
            except BaseException:  # Ctrl-C may have come before the post.
                self._scheduled = False
                raise
        if connection.writes_through:
            connection.flush(self, None)

    def hurry(self) -> None:
        self._connection.post(self._send_now)

    # Everything below runs on the I/O thread.

    def _send_now(self) -> None:
        self._urgent = True
        for call in list(self.in_flight):
            self._connection.expedite(call)
        self._send_or_linger()

    def _send_or_linger(self) -> None:
        self._scheduled = True
        self._connection.backlog[self._send_before_call] = None
        if self._urgent or time.monotonic() >= self._sent + self.linger or self.queued - self.answered >= WINDOW // 4:
            self._send(_IN_FLIGHT)
        else:
            self._connection.later(self._sent + self.linger, self._send_or_linger)

    def _send_before_call(self, overtakes: int) -> None:
        if len(self._queue) > overtakes:
            self._send(_MOST_IN_FLIGHT)

    def _send(self, most: int) -> None:
        before = self._sent
        while self._queue and len(self.in_flight) < most:
            call, end = self._next_message()
            call.on_done, call.lane = self._finished, WRITE
            # On a slow link, this lets the broker know that a write of many messages began before a reset.
            call.deferred = call.header.get("continues") is False
            self.in_flight.append(call)
            self._ends.append(end)
            self._connection.submit(call)
            if self._urgent:
                self._connection.expedite(call)
            self._sent = time.monotonic()
        if self._queue:
            return
        self._urgent = False
        if before < self._sent < before + 2 * self.linger:  # The caller is busy, so it is spared a wake for each write.
            self._connection.later(self._sent + self.linger, self._send_or_linger)
            return
        self._scheduled = False
        if self._queue:  # A caller added a write just now, and saw the flag still set.
            self._connection.post(self._send_or_linger)
        else:
            self._connection.backlog.pop(self._send_before_call, None)

    def _next_message(self) -> tuple[Call, int]:
        first, end = self._queue.popleft()
        if isinstance(first.data, Value):
            return Call({**first.header, "count": first.rows}, [first.data]), end
        writes, room, queue = [first], self.message_bytes // 2 - first.credit, self._queue
        while queue:
            write = queue[0][0]
            room -= write.credit
            if write.header is not first.header or isinstance(write.data, Value) or room < 0:
                break
            writes.append(write)
            end = queue.popleft()[1]
        return self._join(writes), end

    @abc.abstractmethod
    def _join(self, writes: list[Write]) -> Call:
        """One call for neighbouring writes."""

    def _finished(self, call: Call) -> None:
        index = self.in_flight.index(call)
        if call.error is not None:
            self._fail(call.error, self._ends[index])
        del self.in_flight[index]
        if index:  # The call was answered out of turn, so the one before it now stands for both.
            del self._ends[index - 1]
        else:
            self.answered = self._ends.popleft()
        self.progress.notify()
        if (self._queue or call.error) and not self._connection.status.stopped:  # A failure may have emptied the queue.
            self._send_or_linger()

    def _fail(self, error: Error, end: int) -> None:
        excused_kind, excused_end = self._excused
        if type(error) is excused_kind and end <= excused_end:
            return
        self.fail(error)
        # The queued writes fail with this one. They would each wait out the timeout, or land in the next run.
        if isinstance(error, Unavailable | Finished):
            while self._queue:
                self._ends[-1] = self._queue.popleft()[1]
