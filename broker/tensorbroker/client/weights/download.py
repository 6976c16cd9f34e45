"""One version of some weights, read from front to back while it arrives. The broker pins it for as long as it takes.

A long reply comes only as fast as the client asks for more. Here that is as fast as the reader takes it, so a few
chunks are all that the client holds.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from tensorbroker import _posix
from tensorbroker._errors import LimitExceeded, Unavailable, fresh, quote
from tensorbroker.client.condition import Condition
from tensorbroker.client.connection import Connection
from tensorbroker.client.weights.own_copy import NOTHING, stamp_of
from tensorbroker.protocol import REPLY_WINDOW, Call, revisions
from tensorbroker.wire import CHUNK, Array, Frame, Header, Value, aligned

_MOST_OPEN = REPLY_WINDOW // CHUNK // 2  # The broker counts each as a chunk of the client's window.


class Download:
    """The I/O thread runs `_arrived` and `_ended`, and one reader at a time runs the rest."""

    def __init__(self, connection: Connection, fetch: Header, deadline: float | None) -> None:
        """Waits for the reply to begin. A broker that cannot stream sends the whole version first."""
        if sum(not call.done for call in list(connection.streams)) >= _MOST_OPEN:
            raise LimitExceeded(f"a client may have {_MOST_OPEN} iterators of named_tensors open; close() the others")
        self._connection, self._changed = connection, Condition()
        self._call = call = Call(fetch, deadline=deadline)
        call.private, call.on_done = False, self._ended
        if connection.supports(revisions.STREAMS, deadline):
            call.header, call.on_chunk = fetch | {"stream": True}, self._arrived
            connection.streams.add(call)
        self._values: Sequence[Value] = ()  # Those that are on their way have no frames.
        self._reply: Header = {}  # This is the one that is arriving. Each reconnection begins another.
        self._arrived_bytes = 0
        self._chunks: deque[list[tuple[int, Frame]]] = deque()  # Each frame comes with its offset in the reply.
        self._frames: deque[tuple[int, Frame]] = deque()  # These are left of the chunk that the reader took last.
        self._has_ended = False
        self.stamp = NOTHING
        try:
            connection.post(call)
            connection.wait(self._has_begun, lambda: connection.explain(call), None)
            if not self._values:
                raise fresh(call.error or self._lost())
        except BaseException:
            self.close()
            raise
        values = self._values if "stream" in call.header else self._values[::-1]
        self._meta: Value = values[0]
        self._tree: Value = values[1]
        self._start: int = 0 if self._meta.frames else aligned(self._meta.size)  # The tree begins there in the reply.
        self.layout: bytes = self._tree.layout

    def meta(self) -> Value:
        """It must be read before the tree."""
        out = np.empty(self._meta.size, np.uint8)
        self._read(self._meta, 0, 0, out)
        return Value(self._meta.layout, len(out), [out])

    def read(self, offset: int, out: Array) -> None:
        """Fills a uint8 array from the tree's bytes. Each read must begin past the one before."""
        self._read(self._tree, self._start, offset, out)

    def close(self) -> None:
        self._tree = self._meta = Value(b"", 0, ())
        self._values, self._call.received = (), []
        self._chunks.clear()
        self._frames.clear()
        self._connection.streams.discard(self._call)
        if not self._connection.status.stopped:  # A forked child must not wake its parent's thread.
            self._connection.abandon(self._call)

    def _has_begun(self, seconds: float) -> bool:
        return self._changed.wait(lambda: self._values or self._has_ended, seconds)

    def _read(self, value: Value, start: int, offset: int, out: Array) -> None:
        if not value.frames:
            self._take(start + offset, out)
            return
        for at in range(0, len(out), CHUNK):
            value.copy_to(offset + at, out[at : at + CHUNK])
            if value.segment:  # Otherwise the whole version would come to count as this process's memory.
                behind = max(offset + at - CHUNK, 0)
                _posix.unmap_pages(value.frames[0].ctypes.data + behind, min(2 * CHUNK, value.size - behind))

    def _take(self, offset: int, out: Array) -> None:
        while len(out):
            while not self._frames:
                self._frames += self._next_chunk()
            start, frame = self._frames[0]
            part = np.frombuffer(frame, np.uint8)[max(offset - start, 0) :][: len(out)]
            if offset < start:  # The gap between two frames is not sent, and is zero.
                part = np.zeros(min(start - offset, len(out)), np.uint8)
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]
            if offset >= start + len(frame):
                self._frames.popleft()

    def _next_chunk(self) -> list[tuple[int, Frame]]:
        call = self._call

        def is_ready(seconds: float) -> bool:
            return self._changed.wait(lambda: self._chunks or self._has_ended, seconds)

        self._connection.wait(is_ready, lambda: None, None)
        try:
            chunk = self._chunks.popleft()
        except IndexError:
            if self._has_ended:
                raise fresh(call.error or self._lost()) from None
            return []  # A reconnection has just begun the reply again.
        self._connection.ask_for_more(call)
        return chunk

    def _lost(self) -> Unavailable:
        name = quote(self._call.header["name"])
        return Unavailable(
            f"version {self.stamp[1]} of weights {name} was lost with the connection; ask for the newest"
        )

    def _arrived(self, call: Call, frames: Sequence[Frame]) -> bool:
        if call.result is not self._reply:
            if self._reply and any(call.result[field] != self._reply[field] for field in ("stamp", "values")):
                return False
            assert call.reassembler is not None
            call.deadline, call.header = None, call.header | {"wait": False}
            self._chunks.clear()
            self._reply, self._arrived_bytes, self.stamp = call.result, 0, stamp_of(call.result)
            self._values = call.reassembler.values
        chunk = []
        for frame in frames:
            chunk.append((start := aligned(self._arrived_bytes), frame))
            self._arrived_bytes = start + len(frame)
        self._chunks.append(chunk)
        self._changed.notify()
        return True

    def _ended(self, call: Call) -> None:
        if call.error is None and not self._reply:
            self.stamp, self._values = stamp_of(call.result), call.received
        call.received, call.on_done = [], None
        call.on_chunk = lambda *_: False  # The reply to a call that was withdrawn may yet begin.
        self._has_ended = True
        self._changed.notify()
