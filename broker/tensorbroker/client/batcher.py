"""Writes that return before the broker has answered: inserts and priority updates.

A caller takes credit, appends a snapshot and goes on. The I/O thread keeps a few messages in flight, and joins all
that piles up behind them into the next one, since it is the cost of a message that bounds small inserts. After
each it waits a moment for more, unless someone waits for them, or a call follows that they must go before.
"""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbroker._errors import Error, Finished, Unavailable
from tensorbroker.client.background import Background
from tensorbroker.images.dedup import Encoded, sections
from tensorbroker.protocol.client_session import Call
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import CHUNK
from tensorbroker.wire.value import Value, padding

if TYPE_CHECKING:
    from tensorbroker.client.io_thread import IoThread

WINDOW = 8 << 20
"""Unacknowledged bytes at which the next write waits."""

_IN_FLIGHT = 2
_MOST_IN_FLIGHT = 64  # when a call behind them forces the writes out
_ENTRY_OVERHEAD = 512
_LINGER = 0.02  # seconds


class Write(NamedTuple):
    header: Header  # neighbours with the very same header object are joined, unless their data is a finished value
    rows: int
    data: list[bytes] | Encoded | Value  # a list has each column's bytes
    credit: int


class Batcher(Background):
    def __init__(self, io: "IoThread", table: str) -> None:
        super().__init__()  # it counts in bytes of credit
        self.table = table
        self.partner: Batcher | None = None  # whose writes ours must not overtake by lingering less
        self._io = io
        self._queue: deque[tuple[Write, int]] = deque()
        self._ends: deque[int] = deque()  # `settled`, once each call in flight is done
        self._adding = threading.Lock()
        self._announced = False  # the I/O thread will look at the queue, so a caller need not wake it
        self._urgent = False
        self._sent = -math.inf

    @property
    def message_bytes(self) -> int:
        return min(CHUNK, self._io.session.limits.value_bytes)

    def has_credit(self) -> bool:
        return self.taken - self.settled < WINDOW or self.failure is not None

    def add(self, writes: Sequence[Write]) -> None:
        """Queues all the writes, or if interrupted none."""
        if self.partner is not None and self.partner._queue:
            self.partner.hurry()
        with self._adding:
            end, entries = self.taken, []
            for write in writes:
                end += write.credit + _ENTRY_OVERHEAD
                entries.append((write, end))
            try:
                self._queue += entries
            finally:
                self.taken = end
        if not self._announced:
            try:
                self._announced = True
                self._io.post(self._announce)
            except BaseException:  # Ctrl-C
                self._announced = False
                raise

    def hurry(self) -> None:
        self._io.post(self._rush)

    # Everything below runs on the I/O thread.

    def _rush(self) -> None:
        self._urgent = True
        self._announce()

    def _announce(self) -> None:
        self._announced = True
        self._io.backlog[self._drain] = None
        if self._urgent or time.monotonic() >= self._sent + _LINGER or self.taken - self.settled >= WINDOW // 4:
            self._pump(_IN_FLIGHT)
        else:
            self._io.later(self._sent + _LINGER, self._announce)

    def _drain(self, spared: int) -> None:
        if len(self._queue) > spared:
            self._pump(_MOST_IN_FLIGHT)

    def _pump(self, most: int) -> None:
        before = self._sent
        while self._queue and len(self.in_flight) < most:
            call, end = self._next_message()
            call.on_done = self._finished
            self.in_flight.append(call)
            self._ends.append(end)
            self._io.submit(call)
            self._sent = time.monotonic()
        if self._queue:
            return
        self._urgent = False
        if before < self._sent < before + 2 * _LINGER:  # a busy caller, who is spared waking us for each write
            self._io.later(self._sent + _LINGER, self._announce)
            return
        self._announced = False
        if self._queue:  # a caller slipped in, and saw the flag still set
            self._io.post(self._announce)
        else:
            self._io.backlog.pop(self._drain, None)

    def _next_message(self) -> tuple[Call, int]:
        (header, count, data, size), end = self._queue.popleft()
        if isinstance(data, Value):
            return Call({**header, "count": count}, [data]), end
        batches: list[Any] = [data]
        most = self.message_bytes // 2
        while self._queue:
            write = self._queue[0][0]
            if write.header is not header or isinstance(write.data, Value) or size + write.credit > most:
                break
            batches.append(write.data)
            count, size, end = count + write.rows, size + write.credit, self._queue.popleft()[1]
        if isinstance(data, list):
            return Call({**header, "count": count}, [_join(zip(*batches, strict=True))]), end
        call = Call({**header, "count": count, "floor": batches[-1].floor})
        _load_frames(batches, call, whole=False)
        call.make_whole = functools.partial(_load_frames, batches, whole=True)
        return call, end

    def _finished(self, call: Call) -> None:
        index = self.in_flight.index(call)
        if call.error is not None:
            self._fail(call.error, self._ends[index])
        del self.in_flight[index]
        if index:  # answered out of turn: the call before it now stands for both
            del self._ends[index - 1]
        else:
            self.settled = self._ends.popleft()
        self.progress.notify()
        if (self._queue or call.error) and self._io.stopped is None:  # a failure may have emptied the queue
            self._announce()

    def _fail(self, error: Error, end: int) -> None:
        if type(error) is self._excused[0] and end <= self._excused[1]:
            return
        self.failure = self.failure or error
        # The writes behind it share its fate. They would each wait out the timeout, or land in the next run.
        if isinstance(error, Unavailable | Finished):
            while self._queue:
                self._ends[-1] = self._queue.popleft()[1]


def _load_frames(batches: list[Encoded], call: Call, *, whole: bool) -> None:
    frames = sections(batches, whole=whole)
    call.header["sections"] = list(map(len, frames))
    call.values = [_join([*zip(*(batch.columns for batch in batches), strict=True), *zip(frames)])]


def _join(columns: Iterable[Sequence[bytes]]) -> Value:
    """Each column's pieces end to end, with every column aligned."""
    pieces: list[bytes] = []
    size = 0
    for column in columns:
        if length := sum(map(len, column)):
            pieces.append(padding(size))
            size += len(pieces[-1]) + length
            pieces += column
    return Value(b"", size, [b"".join(pieces)])
