"""The client's end of a session: the calls that await a reply, and what must be sent again after a reconnection."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from tensorbroker._errors import BY_NAME, Error, Timeout, Unavailable
from tensorbroker.protocol import revisions
from tensorbroker.protocol.call import ABANDON, DONE, QUEUED, SEND, SENT, SUBMIT, WITHDRAWN, Call
from tensorbroker.protocol.operations import OPERATIONS
from tensorbroker.protocol.server_session import REPLY_WINDOW
from tensorbroker.wire import Frame, Header, Limits, Value, header as headers, multipart


class Segments(Protocol):
    """What a session needs of shared memory."""

    def is_borrowed(self, value: Value) -> bool: ...

    def attach(self, call: Call, name: str, size: int) -> Frame: ...

    def take_releases(self) -> Header: ...


class ClientSession:
    """The open calls, and the news that rides on the next message. The I/O thread owns all of it but `loaded`."""

    def __init__(self, send: Callable[[bytes, Sequence[Frame]], None], segments: Segments) -> None:
        self.calls: dict[int, Call] = {}
        self.limits = Limits()
        self.lacked: dict[str, str] = {}  # The broker or a relay is too old for these additions to the wire.
        self.online = False
        self.removals = 0  # This counts the resets and deletions that the broker has told of.
        self.unconfirmed = 0  # The broker keeps so many bytes of replies until this client confirms them.
        self.loaded: dict[str, tuple[int, int]] = {}  # Subscribers add the stamps that they load, from any thread.
        self._send, self._segments = send, segments
        self._ids = itertools.count(1)
        self._confirm: list[int] = []

    def submit(self, call: Call, now: float) -> None:
        call.advance(SUBMIT)
        call.id, call.since = next(self._ids), now
        self.calls[call.id] = call
        if self.online:
            self._transmit(call, now)

    def abandon(self, call: Call, error: Error) -> None:
        """Stops waiting for a call. One that was sent stays open until the broker says how it ended."""
        if call.state is DONE:
            self._orphan(call)
        elif call.state is QUEUED:
            del self.calls[call.id]
        elif call.state is SENT and self.online:
            self.tell({"op": "cancel", "id": call.id})
        call.finish(error, ABANDON)

    def give_up(self, call: Call, why: str) -> None:
        """Ends a call whose deadline has passed while the broker was silent."""
        if not call.done:
            unknown = _may_be_applied(call)
            self.abandon(call, Unavailable(f"{why}; the write may have been applied") if unknown else Timeout(why))

    def resume(self, forgotten: bool, now: float) -> None:
        """Sends every open call, in order, on a new socket. If `forgotten`, the broker has lost only the session."""
        self.online = True
        self._confirm.clear()
        for call in list(self.calls.values()):
            call.reassembler, call.result = None, {}
            if call.state is WITHDRAWN:
                self.tell({"op": "cancel", "id": call.id})
            elif forgotten and _may_be_applied(call):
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
        call, op = self.calls.get(header["id"]), header.get("op")
        if call is None:
            return
        if op == "pull":
            for chunk in call.chunks[header["start"] : header["stop"]]:
                self.tell({"op": "chunk", "id": call.id}, chunk)
        elif op == "again":
            if call.make_whole is not None:
                call.make_whole(call)
                self._transmit(call, now)
        else:
            if op is None:
                self._begin_reply(call, header)
            self._continue_reply(call, frames)

    def _begin_reply(self, call: Call, header: Header) -> None:
        call.result, call.removals = header, self.removals
        if "paced" in header and call.on_download is not None:
            call.on_download(call)
        if "values" in header:
            attach = functools.partial(self._segments.attach, call)
            call.reassembler = multipart.Reassembler(header["values"], self.limits, attach)

    def _continue_reply(self, call: Call, frames: Sequence[Frame]) -> None:
        if call.reassembler is not None:
            call.reassembler.add(frames)
            if not call.reassembler.complete:
                if "paced" in call.result:
                    self.tell({"op": "more", "id": call.id})
                return
            call.received = call.reassembler.finish(bytearray)
            self.unconfirmed += call.reassembler.size
        del self.calls[call.id]
        self._confirm.append(call.id)
        if len(self._confirm) >= self.limits.parked_requests // 4:  # Unconfirmed replies count against that limit.
            self.unconfirmed = REPLY_WINDOW
        if call.state is WITHDRAWN:
            self._orphan(call)
        code = call.result.get("error")
        call.finish(None if code is None else BY_NAME.get(code, Error)(call.result["message"]))

    def _orphan(self, call: Call) -> None:
        if call.on_orphan is not None and call.result and "error" not in call.result:
            call.on_orphan(call)
        call.received = []

    def _transmit(self, call: Call, now: float) -> None:
        header = {**call.header, "id": call.id}
        if call.deadline is not None:
            header["timeout"] = max(call.deadline - now, 0.0)
        frames: Sequence[Frame] = ()
        if call.values:
            header["values"], call.chunks = multipart.split(call.values, self._segments.is_borrowed)
            if len(call.chunks) == 1:
                frames = call.chunks[0]
            else:
                header["deferred"] = True
        try:
            if self.lacked:
                revisions.require_support(header, self.lacked)
            self.tell(header, frames)
            call.advance(SEND)
        except Error as error:
            del self.calls[call.id]
            call.finish(error)


def _may_be_applied(call: Call) -> bool:
    return call.state is SENT and OPERATIONS[call.header["op"]].write
