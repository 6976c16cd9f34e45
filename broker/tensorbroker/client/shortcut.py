"""The short path of a call that waits: while the I/O thread has nothing to do, the caller uses the socket itself.

A caller changes only this object and its own calls, and never the session. The I/O thread takes over whatever it
finds here when it wants the socket back. If Ctrl-C may have split or lost a message, it also reconnects, which sends
every open call again and so mends anything.
"""

import functools
import time
from collections.abc import Sequence
from typing import Any

import zmq

from tensorbroker._errors import Error
from tensorbroker.client.shm import SharedMemory
from tensorbroker.net import transport
from tensorbroker.protocol import Call, ClientSession
from tensorbroker.protocol.client_session import error_in
from tensorbroker.wire import ALIGN, CHUNK, Frame, Header, Reassembler, Value, header as headers, multipart

LONGEST_WAIT = 0.04  # A caller gives up the socket within about so many seconds.

_MOST_OPEN = 8
_WAITS = 10  # A reply that has not come after so many of the socket's waits is left to the I/O thread.
_LOOKS, _PAUSE = 500, 0.0005  # The I/O thread looks so many times, so many seconds apart, for a caller to be done.
_TAKEN_BACK = object()


class _UnreadableError(Exception):
    """A reply's values could not be read. The I/O thread will have it sent again, and then report the cause."""


class Shortcut:
    """One loan of the socket. A caller owns all of it while its call is in `_holder`, and then the I/O thread."""

    def __init__(self, socket: transport.Socket, session: ClientSession, shm: SharedMemory) -> None:
        self.open: dict[int, Call] = {}  # These have an id, and may have been sent. Whoever pops one owns it.
        self.confirm, self.unconfirmed = session.take_confirmations()
        self.unread: list[Frame] | None = None  # This message is for the I/O thread.
        self.torn = False  # A message may be half sent, or lost.
        self.sent = 0.0
        self._socket, self._session, self._shm, self._mappings = socket, session, shm, shm.mappings
        self._holder: dict[None, object] = {}
        self._closed = False
        self._answered: tuple[Call, Header, list[Value]] | None = None  # This reply is being handed to its call.

    def carry(self, call: Call, *, wait: bool) -> bool:
        """Sends a call, and perhaps waits for its reply. Returns False if the I/O thread must do the rest."""
        try:
            if self._holder.setdefault(None, call) is not call or self._closed or self.torn:
                return False
            self.torn = True
            carried = call.id in self.open if call.id else self._send(call)
            while carried and wait and not call.done:
                carried = self._receive()
            self.torn = False
            return carried
        except (zmq.ZMQError, _UnreadableError):
            return False
        finally:
            self.leave(call)

    def leave(self, call: Call) -> None:
        """Only the thread that carries the call may say this."""
        if self._holder.get(None) is call:
            del self._holder[None]

    def _send(self, call: Call) -> bool:
        session = self._session
        if len(self.open) >= _MOST_OPEN:
            return False
        header = {**call.header, "id": (call_id := next(session.ids)), "confirm": self.confirm}
        frames: Sequence[Frame] = ()
        call.since = now = time.monotonic()
        if call.deadline is not None:
            header["timeout"] = max(call.deadline - now, 0.0)
        if call.values:
            header["values"], (frames, *more) = multipart.split(call.values, self._shm.is_borrowed, session.inlines)
            if more:
                return False
        try:
            head = headers.pack(header)
        except Error:  # The session says what is wrong with it.
            return False
        if len(head) > session.limits.header_bytes // 2:
            return False
        if self._mappings is not None and self._mappings.released:
            head = headers.pack(header | self._mappings.take_releases())
        call.id = call_id
        self.open[call_id] = call
        transport.send(self._socket, (head, *frames))
        self.confirm, self.unconfirmed, self.sent = [], 0, now
        return True

    def _receive(self) -> bool:
        """Ends the calls that the next message answers, if it comes soon, and is no more than their whole replies."""
        for _ in range(_WAITS):
            if (message := transport.wait_for_message(self._socket)) is not None or self._closed:
                break
        if message is None:
            self._closed = True  # No other caller may read this reply, since only the I/O thread runs callbacks.
            return False
        try:
            header = headers.unpack(message[0])
        except Error:
            header = {}
        call, manifest = self.open.get(header.get("id", 0)), header.get("values")
        if call is None or "op" in header or self._closed or (manifest and _may_be_chunked(manifest)):
            self.unread, self._closed = message, True
            return False
        received = self._values_in(manifest, message[1:], call) if manifest else []
        for earlier in header.get("done", ()):
            if earlier in self.open:
                self._finish(self.open[earlier], {"id": earlier}, [])
        self._finish(call, header, received)
        return True

    def _values_in(self, manifest: list[Any], frames: list[Frame], call: Call) -> list[Value]:
        try:
            reassembler = Reassembler(manifest, self._session.limits, functools.partial(self._attach, call))
            reassembler.add(frames)
            received = reassembler.finish(bytearray)
        except (Error, OSError) as error:
            if isinstance(error, OSError) and error.errno is None:  # A signal handler has raised it.
                raise
            raise _UnreadableError from None
        self.unconfirmed += reassembler.size
        return received

    def _attach(self, call: Call, name: str, size: int) -> Frame:
        if self._mappings is None:
            raise Error("the broker sent a segment to a client that cannot map it")
        return self._mappings.open(name, size, private=call.private)

    def _finish(self, call: Call, result: Header, received: list[Value]) -> None:
        self._answered = call, result, received
        if self.open.pop(call.id, None):
            self._hand_over(call, result, received)
        self._answered = None

    def _hand_over(self, call: Call, result: Header, received: list[Value]) -> None:
        call.removals = self._session.removals
        call.finish_directly(result, received, error_in(result))
        self.confirm.append(call.id)

    # Everything below runs on the I/O thread.

    def was_read(self, since: float) -> bool:
        return self.sent > since or bool(self._holder)

    def try_close(self) -> bool:
        """Admits no more callers, and returns False if one still has the socket."""
        self._closed = True
        return self._holder.setdefault(None, _TAKEN_BACK) is _TAKEN_BACK

    def await_caller(self) -> bool:
        """Returns False if it does not come, as when a signal handler that has interrupted it is using the client."""
        for _ in range(_LOOKS):
            if self.try_close():
                return True
            time.sleep(_PAUSE)
        return False

    def take_open(self) -> list[Call]:
        taken = [call for call_id in list(self.open) if (call := self.open.pop(call_id, None))]
        if (answered := self._answered) and answered[0] not in taken and not answered[0].done:
            self._hand_over(*answered)
        return taken


def _may_be_chunked(manifest: list[Any]) -> bool:
    return sum([size + ALIGN for _, size, where in manifest if where is None]) > CHUNK
