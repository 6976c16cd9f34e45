"""When the I/O thread lends its socket to callers, and how it takes it back. `shortcut.py` has the callers' side."""

import math
from collections.abc import Callable, Sequence

from tensorbroker.client.shm import SharedMemory
from tensorbroker.client.shortcut import Shortcut
from tensorbroker.client.status import Status
from tensorbroker.net.dialer import Dialer
from tensorbroker.protocol import ClientSession
from tensorbroker.wire import Frame

_TERM = 0.02  # Seconds. What the broker says unasked, such as that a table is gone, may go unread for so long.
_CONTENDED = 0.5  # Seconds with no loan, after a caller who had the socket has held up other work.


class Lender:
    """The I/O thread owns it. Callers read `shortcut`, and set `wanted`."""

    def __init__(self, dialer: Dialer, session: ClientSession, status: Status, shm: SharedMemory) -> None:
        self.shortcut: Shortcut | None = None
        self.wanted = False  # A caller has waited for a call since the last loan began.
        self.due = math.inf  # The loan ends by then.
        self._dialer, self._session, self._status, self._shm = dialer, session, status, shm
        self._not_before = 0.0
        self._stuck: dict[Shortcut, Callable[[], None]] = {}  # Each has a caller on an old socket, which this closes.

    @property
    def is_engaged(self) -> bool:
        return bool(self.shortcut or self._stuck)

    @property
    def has_stuck_callers(self) -> bool:
        return not all(shortcut.try_close() for shortcut in self._stuck)

    def lend(self, now: float) -> None:
        """The thread has nothing more to send. It lends the socket if it is also owed no reply."""
        session = self._session
        if self.wanted and session.online and not (session.calls or session.lacked or self._status.pings):
            self.wanted = False
            if now >= self._not_before:
                self._dialer.watch(False)
                self.due, self.shortcut = now + _TERM, Shortcut(self._dialer.socket, session, self._shm)

    def renew(self, now: float) -> bool:
        """Prolongs a loan whose callers are still reading the socket, since nothing goes unread then."""
        if renewed := self.shortcut is not None and self.shortcut.was_read(now - _TERM / 2):
            self.due = now + _TERM
        return renewed

    def take_back(self, now: float, *, for_work: bool) -> tuple[Sequence[Frame] | None, bool]:
        """Returns a message that a caller has left unread, and whether the socket must be replaced."""
        unread, torn = None, False
        if (shortcut := self.shortcut) is not None:
            self.shortcut, self.due = None, math.inf
            self._dialer.watch(True)
            if for_work and not shortcut.try_close():
                self._not_before = now + _CONTENDED
            if not shortcut.await_caller():
                self._stuck[shortcut] = self._dialer.forsake()
            unread, torn = shortcut.unread, shortcut.torn or shortcut in self._stuck
            self._session.adopt(shortcut.take_open(), shortcut.confirm, shortcut.unconfirmed)
            if shortcut.sent:
                self.wanted = True
                self._status.sent(shortcut.sent)
                self._status.expect(shortcut.sent)
        for stuck in [each for each in self._stuck if each.try_close()]:
            self._stuck.pop(stuck)()
            if late := stuck.take_open():  # Its caller went on to send this, on the old socket.
                self._session.adopt(late, [], 0)
                torn = True
        return None if torn else unread, torn
