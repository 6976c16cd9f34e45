"""The client's end: the calls that await a reply, and what must be sent again after a reconnection.

One thread owns an outbox. Other threads only make a `Call`, hand it over, and wait for it.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensorbroker._errors import BY_NAME, Error, Timeout, Unavailable
from tensorbroker.protocol.operations import OPERATIONS
from tensorbroker.protocol.server_session import REPLY_WINDOW
from tensorbroker.wire import header as headers
from tensorbroker.wire import multipart
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.value import Frame, Value


class Call:
    """A request, and in time its reply or its error."""

    def __init__(self, header: Header, values: Sequence[Value] = (), deadline: float | None = None) -> None:
        self.header, self.values, self.deadline = header, values, deadline
        self.private = True  # the segments of its reply go to the user, who may write to them
        self.overtakes = 0  # how many pipelined writes may wait for more, and not go before it
        self.id = 0
        self.since = 0.0  # when the outbox took it
        self.era = 0  # the outbox's, as the reply began to arrive
        self.sent = False
        self.abandoned = False
        self.done = False
        self.result: Header = {}
        self.received: list[Value] = []
        self.error: Error | None = None
        self.on_done: Callable[[Call], None] | None = None  # runs on the outbox's thread, before any waiter wakes
        self.on_download: Callable[[Call], None] | None = None  # runs there as a long reply begins to arrive
        self.on_orphan: Callable[[Call], None] | None = None  # runs there if a reply came, but nobody will read it
        self.make_whole: Callable[[Call], None] | None = None  # puts in what it took the broker to hold already
        self.chunks: Sequence[Sequence[Frame]] = ()  # kept to the end: a full broker drops them, and pulls them later
        self.reassembler: multipart.Reassembler | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    @property
    def is_write(self) -> bool:
        return OPERATIONS[self.header["op"]].write

    def finish(self, error: Error | None = None) -> None:
        if not self.done:
            self.error, self.values, self.reassembler, self.make_whole = error, (), None, None
            self.chunks = ()
            if self.on_done is not None:
                self.on_done(self)
            self.done = True
            self._pending.release()

    def wait(self, seconds: float) -> bool:
        if not self.done and self._pending.acquire(timeout=max(seconds, 0)):
            self._pending.release()
        return self.done


class Segments(Protocol):
    """What an outbox needs of shared memory."""

    def is_leased(self, value: Value) -> bool: ...

    def attach(self, call: Call, name: str, size: int) -> Frame: ...

    def take_releases(self) -> Header: ...


class ClientSession:
    def __init__(self, send: Callable[[bytes, Sequence[Frame]], None], segments: Segments) -> None:
        self.calls: dict[int, Call] = {}
        self.limits = Limits()
        self.online = False
        self.era = 0  # counts the resets and deletions that the broker has told of
        self.unconfirmed = 0  # bytes that the broker holds for replies, or takes them to
        self.loaded: dict[str, tuple[int, int]] = {}  # of which the broker is yet to hear; any thread may add to it
        self._send, self._segments = send, segments
        self._ids = itertools.count(1)
        self._confirm: list[int] = []

    def submit(self, call: Call, now: float) -> None:
        call.id, call.since = next(self._ids), now
        self.calls[call.id] = call
        if self.online:
            self._transmit(call, now)

    def abandon(self, call: Call, error: Error) -> None:
        """Stops waiting for a call. If the broker has it, it stays here until the broker says how it ended."""
        if call.abandoned:
            return
        call.abandoned = True
        if call.done:
            self._orphan(call)
        elif not call.sent:
            self.calls.pop(call.id, None)
        elif self.online:
            self.tell({"op": "cancel", "id": call.id})
        reassembler = call.reassembler
        call.finish(error)
        call.reassembler = reassembler

    def give_up(self, call: Call, why: str) -> None:
        """Ends a call whose time has passed while the broker was silent."""
        if not call.done:
            unknown = call.sent and call.is_write
            self.abandon(call, Unavailable(f"{why}; the write may have been applied") if unknown else Timeout(why))

    def resume(self, forgotten: bool, now: float) -> None:
        """Sends every open call, in order, on a new connection. `forgotten`: the broker kept our data, not our ids."""
        self.online = True
        self._confirm.clear()
        for call in list(self.calls.values()):
            call.reassembler, call.result = None, {}
            if call.abandoned:
                self.tell({"op": "cancel", "id": call.id})
            elif forgotten and call.sent and call.is_write:
                del self.calls[call.id]
                call.finish(Unavailable("the broker gave up on this client; the write may have been applied"))
            else:
                self._transmit(call, now)

    def tell(self, header: Header, frames: Sequence[Frame] = ()) -> None:
        """Sends a message, with the confirmations and releases that are due."""
        releases = self._segments.take_releases()
        if self.loaded:
            header = {**header, "loaded": {name: self.loaded.pop(name) for name in list(self.loaded)}}
        try:
            data = headers.pack({**header, **releases, "confirm": self._confirm})
            self.limits.check("header_bytes", len(data), "bytes in one header")
        except Error:
            self._send(headers.pack({"op": "note", **releases}), ())
            raise
        self._confirm, self.unconfirmed = [], 0
        self._send(data, frames)

    def receive(self, header: Header, frames: Sequence[Frame], now: float) -> None:
        for request_id in header.get("done", ()):
            self.receive({"id": request_id}, (), now)
        call = self.calls.get(header["id"])
        if call is None:
            return
        op = header.get("op")
        if op == "pull":
            for chunk in call.chunks[header["start"] : header["stop"]]:
                self.tell({"op": "chunk", "id": call.id}, chunk)
            return
        if op == "again":
            if call.make_whole is not None:
                call.make_whole(call)
                self._transmit(call, now)
            return
        if op is None:
            call.result, call.era = header, self.era
            if "paced" in header and call.on_download is not None:
                call.on_download(call)
            if "values" in header:
                attach = functools.partial(self._segments.attach, call)
                call.reassembler = multipart.Reassembler(header["values"], self.limits, attach)
        if call.reassembler is not None:
            call.reassembler.add(frames)
            if not call.reassembler.complete:
                if "paced" in call.result:
                    self.tell({"op": "more", "id": call.id})
                return
            call.received = call.reassembler.finish(bytearray)
            self.unconfirmed += call.reassembler.size
        self._complete(call)

    def _complete(self, call: Call) -> None:
        del self.calls[call.id]
        self._confirm.append(call.id)
        if len(self._confirm) >= self.limits.parked_requests // 4:
            self.unconfirmed = REPLY_WINDOW
        if call.abandoned:
            self._orphan(call)
        else:
            code = call.result.get("error")
            call.finish(None if code is None else BY_NAME.get(code, Error)(call.result["message"]))

    def _orphan(self, call: Call) -> None:
        if call.on_orphan is not None and call.result and "error" not in call.result:
            call.on_orphan(call)
        call.received = []

    def _transmit(self, call: Call, now: float) -> None:
        header: dict[str, Any] = {**call.header, "id": call.id}
        if call.deadline is not None:
            header["timeout"] = max(call.deadline - now, 0.0)
        frames: Sequence[Frame] = ()
        if call.values:
            header["values"], call.chunks = multipart.split(call.values, self._segments.is_leased)
            if len(call.chunks) == 1:
                frames = call.chunks[0]
            else:
                header["deferred"] = True
        try:
            self.tell(header, frames)
            call.sent = True
        except Error as error:
            del self.calls[call.id]
            call.finish(error)
