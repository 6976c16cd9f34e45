"""A queue's puts. A small item becomes a row of its form, and those that go in the background are joined into runs."""

import struct
import time
from collections.abc import Callable
from typing import Any

from tensorbroker._errors import LimitExceeded
from tensorbroker.client.batcher import ENTRY_OVERHEAD, WINDOW, Batcher, Write
from tensorbroker.client.connection import Connection
from tensorbroker.protocol import Call, Settings
from tensorbroker.protocol.operations import MOST_ITEMS
from tensorbroker.wire import CHUNK, SHARED, Array, Header, Value
from tensorbroker.wire.form import Form, form_of

_MID_SIZED = 16 << 10  # A smaller row crosses the socket faster than it is written into a segment.
_LEAST_CREDIT = CHUNK // 2 // MOST_ITEMS
_PAUSE = 0.05  # A producer that has been idle for so many seconds gives its segment back.

Item = tuple[bytes | None, int | None, bytes | Value, int, int]
"""An item's form and version, and its data: a row, the value of an item with no form, or a segment.

The last two are where its row starts and stops in that segment.
"""


class Puts(Batcher):
    """Callers take places in the segment under `adding`. The I/O thread only ever drops it."""

    linger = 0.004  # A consumer may be waiting for these very items.

    def __init__(self, connection: Connection, keep_owner: Callable[[], None]) -> None:
        super().__init__(connection, keep_owner)
        self._segment: Value | None = None
        self._filled = 0
        self._streak = 0  # So many bytes of mid-sized rows have come since the last pause.
        self._seen = 0  # This is what `queued` was when the last pause began.

    @property
    def message_bytes(self) -> int:
        return min(super().message_bytes, self._connection.status.limits.header_bytes)

    def put(self, header: Header, tree: Any, version: int | None, deadline: float | None) -> None:
        """Waits until the broker has admitted an item, after all the earlier ones."""
        item = self._snapshot(tree, version, deadline, shared=False)
        self.catch_up(deadline)
        if isinstance(data := item[2], Value):
            self._connection.call({**header, "version": version}, [data], deadline)
        else:
            runs = [(item[0], 1, 0, version)]
            self._connection.call({**header, "runs": runs}, [Value(b"", len(data), [data])], deadline)

    def catch_up(self, deadline: float | None) -> None:
        if self.answered < self.queued or self.failure is not None:
            self._connection.flush(self, deadline)

    def put_later(
        self, header: Header, tree: Any, version: int | None, settings: Settings, deadline: float | None
    ) -> None:
        """Waits for credit, and queues a copy of an item."""
        if self.queued - self.answered >= WINDOW or self.failure is not None:
            self._connection.wait_for(self, self.has_credit, deadline)
        data: Item | Value
        form, _, body, start, stop = data = self._snapshot(tree, version, deadline, shared=True)
        if form is not None:
            size = stop - start + len(form)
        else:
            assert isinstance(body, Value)
            size = body.size + len(body.layout)
            if body.size >= SHARED or not self._connection.supports("queue.put runs", deadline):
                header, data = {**header, "version": version}, body
        # An item takes at least its share of the capacity, so that the window holds no more items than the queue.
        share = -(-WINDOW // settings["capacity"]) - ENTRY_OVERHEAD if settings["capacity"] else 0
        if settings["max_bytes"] is not None and size > settings["max_bytes"]:
            self._require_fit(data, settings["max_bytes"])
        self.add((Write(header, 1, data, max(size, share, _LEAST_CREDIT)),))

    def _require_fit(self, data: Item | Value, max_bytes: int) -> None:
        form, body = (None, data) if isinstance(data, Value) else (data[0], data[2])
        if form is None:
            assert isinstance(body, Value)
            size = max(body.size, len(body.layout))
        else:
            size = max(form_of(form, self._connection.status.limits).layout.size, len(form))
        if size > max_bytes:
            raise never_fits(size, max_bytes)

    def _snapshot(self, tree: Any, version: int | None, deadline: float | None, *, shared: bool) -> Item:
        connection, arrays, numbers = self._connection, list[Array](), list[Any]()
        form = connection.forms.find(tree, connection.status.limits, arrays, numbers)
        if form is not None and connection.supports("queue.put runs", deadline):
            try:
                if shared and form.stride >= _MID_SIZED and (place := self._place(form)):
                    segment, start = place
                    form.pack_into(segment.frames[0], start, arrays, numbers)
                    return form.data, version, segment, start, start + form.stride
                return form.data, version, form.pack(arrays, numbers), 0, form.stride
            except struct.error:  # An integer has more than 64 bits.
                pass
        return None, version, connection.encode(tree, deadline), 0, 0

    def _place(self, form: Form) -> tuple[Value, int] | None:
        """Room for a row in shared memory. Only a busy producer borrows any, and the longer it is busy the more."""
        self._streak += form.stride
        with self.adding:
            segment, start = self._segment, self._filled
            if segment is not None and start + form.stride <= segment.size:
                self._filled = start + form.stride
                return segment, start
        if self._streak <= 2 * SHARED or self.is_idle:
            return None
        segment = self._connection.borrow(min(1 << self._streak.bit_length(), CHUNK))
        with self.adding:
            self._segment = None
            self._filled = form.stride
            self._segment = segment
        if segment is None:
            self._streak = -CHUNK
        return None if segment is None else (segment, 0)

    # Everything below runs on the I/O thread.

    def _join(self, writes: list[Write]) -> Call:
        runs: list[list[Any]] = []
        bodies: list[Any] = []
        last: Item = None, None, b"", 0, 0
        for write in writes:
            form, version, body, start, stop = item = write.data
            is_row = type(body) is bytes
            follows = type(last[2]) is bytes if is_row else body is last[2] and start == last[4]
            if follows and form is not None and form == last[0] and version == last[1]:
                runs[-1][1] += 1
            else:
                runs.append([form, 1, start, version])
                bodies.append([] if is_row else body)
            if is_row:
                bodies[-1].append(body)
            elif form is not None:
                bodies[-1] = body, stop
            last = item
        return Call({**writes[0].header, "runs": runs}, list(map(_value, bodies)))

    def _finished(self, call: Call) -> None:
        super()._finished(call)
        if self._streak and self.is_idle:
            self._seen = self.queued
            self._connection.later(time.monotonic() + _PAUSE, self._end_streak)

    def _end_streak(self) -> None:
        if self.queued == self._seen:
            self._segment, self._streak = None, 0


def never_fits(size: int, max_bytes: int) -> LimitExceeded:
    return LimitExceeded(f"an item of {size:,} bytes can never fit this queue: max_bytes is {max_bytes:,}")


def _value(body: list[bytes] | tuple[Value, int] | Value) -> Value:
    if isinstance(body, list):
        rows = b"".join(body)
        return Value(b"", len(rows), [rows])
    if isinstance(body, tuple):
        segment, stop = body
        return Value(b"", stop, [segment.frames[0][:stop]], segment.segment)
    return body
