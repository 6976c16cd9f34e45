"""The client's end of a session: the calls that await a reply, and what must be sent again after a reconnection."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

from tensorbroker._errors import BY_NAME, Error, Finished, Timeout, Unavailable, quote
from tensorbroker.protocol import revisions
from tensorbroker.protocol.call import ABANDON, DONE, QUEUED, SEND, SENT, SUBMIT, WITHDRAWN, Call
from tensorbroker.protocol.operations import OPERATIONS
from tensorbroker.protocol.server_session import REPLY_WINDOW
from tensorbroker.protocol.window import Window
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
        self.window = Window(self.calls, self.limits.parked_requests)
        self.lacked: dict[str, str] = {}  # The broker or a relay is too old for these additions to the wire.
        self.ids = itertools.count(1)  # A caller who has borrowed the socket draws from it too.
        self.online = False
        self.removals = 0  # This counts the resets and deletions that the broker has told of.
        self.unconfirmed = 0  # The broker keeps so many bytes of replies until this client confirms them.
        self.loaded: dict[str, tuple[int, int]] = {}  # Subscribers add the stamps that they load, from any thread.
        self._send, self._segments = send, segments
        self._confirm: list[int] = []

    def submit(self, call: Call, now: float) -> None:
        call.advance(SUBMIT)
        call.id, call.since = next(self.ids), now
        self.calls[call.id] = call
        if self.online and self.window.admit(call):
            self._transmit(call, now)
        else:
            self.window.hold(call)
            self.send_held(now)

    @property
    def inlines(self) -> bool:
        return revisions.INLINE not in self.lacked and self.limits.header_bytes >= multipart.ROOMY_HEADER

    def set_lacked(self, lacked: dict[str, str]) -> None:
        """Changes the dict in place, since callers hold it."""
        self.lacked |= lacked
        for addition in self.lacked.keys() - lacked.keys():
            del self.lacked[addition]

    def take_confirmations(self) -> tuple[list[int], int]:
        """The replies that are yet to be confirmed, and their bytes. Whoever takes them must send them."""
        taken, self._confirm, self.unconfirmed = (self._confirm, self.unconfirmed), [], 0
        return taken

    def adopt(self, calls: list[Call], confirm: list[int], unconfirmed: int) -> None:
        """Takes over from a caller who used the socket: the calls that it may have sent, and what it must confirm."""
        for call in calls:
            call.advance(SUBMIT)
            call.advance(SEND)
            self.calls[call.id] = call
        self._confirm += confirm
        self.unconfirmed += unconfirmed

    def expedite(self, call: Call, now: float) -> None:
        """Someone now waits for a background call."""
        if call.state is QUEUED:
            self.window.expedite(call)
            self.send_held(now)

    def set_waiting(self, call: Call, waiting: bool) -> None:
        """Tells the broker that someone has begun, or ceased, to wait for a call that was made ahead."""
        call.header = {**call.header, "waiting": waiting}
        if call.state is SENT and self.online:
            self.tell({"op": "waiting", "id": call.id, "waiting": waiting})

    def ask_for_more(self, call: Call) -> None:
        if self.online and not call.done:
            self.tell({"op": "more", "id": call.id})

    def send_held(self, now: float) -> None:
        if self.online and self.window.held:
            for call in self.window.due(now):
                self._transmit(call, now)

    def abandon(self, call: Call, error: Error) -> None:
        """Stops waiting for a call. One that was sent stays open until the broker says how it ended."""
        if call.state is DONE:
            self._orphan(call)
        elif call.state is QUEUED:
            self._close(call)
        elif call.state is SENT and call.is_streaming:  # Confirming a reply gives up the rest of it.
            self.unconfirmed = REPLY_WINDOW
            self._fail(call, error)
        elif call.state is SENT and self.online:
            self.tell({"op": "cancel", "id": call.id})
        call.finish(error, ABANDON)

    def give_up(self, call: Call, why: str) -> None:
        """Ends a call whose deadline has passed while the broker was silent."""
        if not call.done:
            unknown = _may_be_applied(call)
            self.abandon(call, Unavailable(f"{why}; the write may have been applied") if unknown else Timeout(why))

    def sent(self) -> list[Call]:
        """The open calls that a broker may have."""
        return [call for call in self.calls.values() if call.state is not QUEUED]

    def missed_removal(self, kind: str | None, name: str, when: float) -> None:
        """A resource, or with no `kind` every one, was removed while the client was away. Older writes go with it."""
        for call in list(self.calls.values()):
            op, own_name = call.header["op"], call.header.get("name")
            if call.done or (kind is not None and (op.partition(".")[0], own_name) != (kind, name)):
                continue
            call.doubtful = call.state is SENT
            if OPERATIONS[op].ordered and call.since < when:
                self._fail(
                    call, Finished(f"{op.partition('.')[0]} {quote(own_name)} was removed before this write came")
                )

    def resume(self, forgotten: bool, now: float, longest_pause: float = math.inf) -> None:
        """Sends every open call, in order, on a new socket, except a write whose receipt the broker may have dropped.

        That is any if it has `forgotten` the session, and else one during which this process paused for too long.
        """
        self.window.limit, self.window.stalled = self.limits.parked_requests, False
        for call in self.sent():
            call.reassembler, call.result = None, {}
            if call.state is WITHDRAWN:
                self.tell({"op": "cancel", "id": call.id})
            elif _may_be_applied(call) and (forgotten or call.paused > longest_pause):
                self._fail(call, Unavailable("the broker gave up on this client; the write may have been applied"))
            else:
                call.paused, call.pulled = 0.0, False
                self._transmit(call, now)
        self.online = True  # Calls that were made meanwhile, by those that failed, were held until now.
        self.send_held(now)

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
            call.pulled = True
            for chunk in call.chunks[header["start"] : header["stop"]]:
                self.tell({"op": "chunk", "id": call.id}, chunk)
        elif op == "again":
            if call.make_whole is not None:
                call.make_whole(call)
                self._transmit(call, now)
        else:
            self._read_reply(call, header, frames)
            if self.window.held:
                self.send_held(now)

    def _read_reply(self, call: Call, header: Header, frames: Sequence[Frame]) -> None:
        try:
            if "op" not in header:
                self._begin_reply(call, header)
            if call.reassembler is not None and not self._continue_reply(call, call.reassembler, frames):
                return
            error = error_in(call.result)
        except OSError:  # A segment would not map. The I/O thread has the reply sent again without one.
            raise
        except Exception as problem:
            self._orphan(call)
            reason = problem if isinstance(problem, Error) else quote(problem)
            error = (type(problem) if isinstance(problem, Error) else Error)(f"the reply could not be read: {reason}")
        else:
            if call.state is WITHDRAWN:
                self._orphan(call)
        self._close(call)
        self._confirm.append(call.id)
        if len(self._confirm) >= self.limits.parked_requests // 4:  # Unconfirmed replies count against that limit.
            self.unconfirmed = REPLY_WINDOW
        call.finish(error)

    def _begin_reply(self, call: Call, header: Header) -> None:
        call.result, call.removals = header, self.removals
        if "paced" in header and call.on_download is not None:
            call.on_download(call)
        if "values" in header:
            attach = functools.partial(self._segments.attach, call)
            call.reassembler = multipart.Reassembler(header["values"], self.limits, attach)

    def _continue_reply(self, call: Call, reassembler: multipart.Reassembler, frames: Sequence[Frame]) -> bool:
        """Returns whether the reply is now whole."""
        reassembler.add(frames)
        del call.spent[: len(frames)]
        if call.on_chunk is not None and call.is_streaming:
            reassembler.forget_frames()
            if is_over := not call.on_chunk(call, frames) or reassembler.complete:
                self.unconfirmed = REPLY_WINDOW  # The broker must soon hear that it may let go.
            return is_over
        if reassembler.complete:
            call.received = reassembler.finish(bytearray)
            self.unconfirmed += reassembler.size
        elif "paced" in call.result:
            self.tell({"op": "more", "id": call.id})
        return reassembler.complete

    def _close(self, call: Call) -> None:
        self.window.close(call)
        del self.calls[call.id]

    def _fail(self, call: Call, error: Error) -> None:
        self._close(call)
        self._confirm.append(call.id)  # The broker may be keeping a reply to it.
        call.finish(error)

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
            inline = self.inlines and not call.deferred
            header["values"], call.chunks = multipart.split(call.values, self._segments.is_borrowed, inline)
            if len(call.chunks) == 1 and not (call.deferred and call.chunks[0]):
                frames = call.chunks[0]
            else:
                header["deferred"] = True
        try:
            if self.lacked:
                revisions.require_support(header, self.lacked)
            self.tell(header, frames)
            call.advance(SEND)
        except Error as error:
            self._fail(call, error)


def error_in(reply: Header) -> Error | None:
    return BY_NAME.get(reply["error"], Error)(reply["message"]) if "error" in reply else None


def _may_be_applied(call: Call) -> bool:
    return call.state is SENT and OPERATIONS[call.header["op"]].write
