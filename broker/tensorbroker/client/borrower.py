"""Segments to fill, borrowed from the broker. A stream of equal values asks ahead, to save each a round trip."""

import time
from collections import deque
from typing import TYPE_CHECKING

from tensorbroker._errors import Timeout, Unavailable
from tensorbroker.protocol.client_session import Call
from tensorbroker.shm.mappings import Mappings
from tensorbroker.wire.value import Value

if TYPE_CHECKING:
    from tensorbroker.client.connection import Connection

_STREAM = 0.05  # seconds between values, at most. A segment that was asked for ahead is given back after as long
_LARGEST_AHEAD = 32 << 20  # beside the copy of anything larger, a round trip is nothing


class Borrower:
    def __init__(self, connection: "Connection") -> None:
        self._connection, self._shm = connection, connection.io.shm
        self._ahead: deque[tuple[Call, Mappings]] = deque()  # whichever thread pops one owns it
        self._last = 0, 0.0

    def take(self, size: int) -> Value | None:
        """None if there is no segment. It never waits for one to come free."""
        if (mappings := self._shm.mappings) is None or self._shm.relayed:
            return None
        call = self._asked_ahead(size, mappings) or self._request(size, mappings)
        try:
            name = self._connection.run(call).result["segment"]
        except (Timeout, Unavailable):
            return None
        if name is None or self._shm.mappings is not mappings:
            self._connection.abandon(call)
            return None
        try:
            value = Value(b"", size, [mappings.open(name, size, private=False)], name)
        except OSError as error:
            self._shm.warn(error)
            return None
        (last_size, then), self._last = self._last, (size, time.monotonic())
        if size == last_size <= _LARGEST_AHEAD and self._last[1] - then < _STREAM:
            self._ask_ahead(size, mappings)
        return value

    def _request(self, size: int, mappings: Mappings) -> Call:
        def give_back(call: Call) -> None:
            if call.result["segment"] and (current := self._shm.mappings) is not None:
                current.released.append((call.result["segment"], current is not mappings))

        call = Call({"op": "broker.lease", "size": size}, deadline=time.monotonic())
        call.on_orphan = give_back
        return call

    def _ask_ahead(self, size: int, mappings: Mappings) -> None:
        call, io = self._request(size, mappings), self._connection.io
        call.on_done = lambda _: io.later(time.monotonic() + _STREAM, self._expire)
        self._ahead.append((call, mappings))
        io.post(call)

    def _asked_ahead(self, size: int, mappings: Mappings | None) -> Call | None:
        """Gives back those that do not suit."""
        while True:
            try:
                call, asked_on = self._ahead.popleft()
            except IndexError:
                return None
            if (call.header["size"], asked_on) == (size, mappings):
                return call
            self._connection.abandon(call)

    def _expire(self) -> None:
        self._asked_ahead(0, None)
