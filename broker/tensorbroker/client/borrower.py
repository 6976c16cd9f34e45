"""Shared segments to fill, borrowed from the broker. A stream of values of one size asks ahead, to save round trips."""

import time
from collections import deque
from collections.abc import Callable

from tensorbroker._errors import Timeout, Unavailable
from tensorbroker.client.io_thread import IoThread
from tensorbroker.protocol import Call
from tensorbroker.shm.mappings import Mappings
from tensorbroker.wire import Value

_STREAM = 0.05  # The most seconds between the values of a stream. A segment that nobody takes for as long goes back.
_LARGEST_AHEAD = 32 << 20  # Beside the copy of anything larger, a round trip is nothing.


class Borrower:
    """The requests that were made ahead of need. Whichever thread pops one from `_ahead` owns it."""

    def __init__(self, io: IoThread, run: Callable[[Call], Call]) -> None:
        self._io, self._shm, self._run = io, io.shm, run
        self._ahead: deque[tuple[Call, Mappings]] = deque()
        self._last_size, self._last_time = 0, 0.0

    def take(self, size: int) -> Value | None:
        """Returns None if the broker has no segment now: it never waits for one to come free."""
        if (mappings := self._shm.mappings) is None or self._io.status.relayed:
            return None
        call = self._asked_ahead(size, mappings) or self._request(size, mappings)
        try:
            name = self._run(call).result["segment"]
        except (Timeout, Unavailable):
            return None
        if name is None or self._shm.mappings is not mappings:
            self._io.abandon(call)
            return None
        try:
            value = Value(b"", size, [mappings.open(name, size, private=False)], name)
        except OSError as error:
            self._shm.warn(error)
            return None
        now = time.monotonic()
        if size == self._last_size <= _LARGEST_AHEAD and now - self._last_time < _STREAM:
            self._ask_ahead(size, mappings)
        self._last_size, self._last_time = size, now
        return value

    def _request(self, size: int, mappings: Mappings) -> Call:
        def give_back(call: Call) -> None:
            if call.result["segment"] and (current := self._shm.mappings) is not None:
                current.released.append((call.result["segment"], current is not mappings))

        call = Call({"op": "broker.lease", "size": size}, deadline=time.monotonic())
        call.on_orphan = give_back
        return call

    def _ask_ahead(self, size: int, mappings: Mappings) -> None:
        call = self._request(size, mappings)
        try:
            self._io.carry(call, wait=False)
        finally:  # No other thread may have the call while this one carries it.
            self._ahead.append((call, mappings))
        self._io.inbox.ensure_timer(_STREAM, self._expire)

    def _asked_ahead(self, size: int, mappings: Mappings | None) -> Call | None:
        """A request for such a segment, if one was made ahead. Those for any other are given back."""
        while True:
            try:
                call, asked_on = self._ahead.popleft()
            except IndexError:
                return None
            if (call.header["size"], asked_on) == (size, mappings):
                return call
            self._io.abandon(call)

    def _expire(self) -> None:
        if time.monotonic() < self._last_time + _STREAM:
            self._io.later(self._last_time + _STREAM, self._expire)
        else:
            self._asked_ahead(0, None)
