"""One request of a client, from its making to its outcome. Every change of its state is a row of `TRANSITIONS`."""

import enum
import threading
from collections.abc import Callable, Sequence

from tensorbroker._errors import Error
from tensorbroker.wire import Frame, Header, Reassembler, Value


class CallState(enum.StrEnum):
    NEW = "the I/O thread has yet to take it"
    QUEUED = "it has an id, and no broker has seen it"
    SENT = "the broker may have it"
    WITHDRAWN = "the caller has stopped waiting, and the broker has yet to say how it ended"
    DONE = "its reply or its error is there for the caller"
    DISCARDED = "it has ended, and nobody will read the reply"


class CallEvent(enum.StrEnum):
    SUBMIT, SEND, FINISH, ABANDON = "submit", "send", "finish", "abandon"


class Lane(enum.IntEnum):
    """Who waits for a call. `window.py` holds back all but the last sort when the broker has no room for them."""

    CHORE = 0  # Nobody waits, and the broker answers at once.
    WRITE = 1
    PREFETCH = 2
    WAITED = 3


CHORE, WRITE, PREFETCH, WAITED = Lane
NEW, QUEUED, SENT, WITHDRAWN, DONE, DISCARDED = CallState
SUBMIT, SEND, FINISH, ABANDON = CallEvent

TRANSITIONS = {
    NEW: {SUBMIT: QUEUED, FINISH: DONE, ABANDON: DISCARDED},
    QUEUED: {SEND: SENT, FINISH: DONE, ABANDON: DISCARDED},
    SENT: {SEND: SENT, FINISH: DONE, ABANDON: WITHDRAWN},
    WITHDRAWN: {FINISH: DISCARDED, ABANDON: WITHDRAWN},
    DONE: {FINISH: DONE, ABANDON: DISCARDED},
    DISCARDED: {FINISH: DISCARDED, ABANDON: DISCARDED},
}


class Call:
    """A request, and in time its reply or its error.

    The caller's thread makes a call and posts it. The I/O thread then owns it, and runs its callbacks, until `done`.
    On the short path the caller keeps it, and it goes from its first state straight to `DONE`.
    """

    def __init__(
        self, header: Header, values: Sequence[Value] = (), deadline: float | None = None, lane: Lane = WAITED
    ) -> None:
        self.header, self.values, self.deadline, self.lane = header, values, deadline, lane
        self.private = True  # The segments of the reply go to the user, who may write to them.
        self.overtakes = 0  # So many background writes may linger, and go after this call.
        self.on_done: Callable[[Call], None] | None = None  # This runs before any waiter wakes.
        self.on_download: Callable[[Call], None] | None = None  # This runs as a long reply begins to arrive.
        self.on_chunk: Callable[[Call, Sequence[Frame]], bool] | None = None  # It takes frames, or wants no more.
        self.on_orphan: Callable[[Call], None] | None = None  # This runs if a reply came that nobody will read.
        self.make_whole: Callable[[Call], None] | None = None  # This adds the data that the broker turns out to lack.
        self.state = NEW
        self.id = 0
        self.since = 0.0  # This is when it was submitted.
        self.removals = 0  # This is the session's count of them, as the reply began to arrive.
        self.doubtful = False  # Its reply may be one that the broker made before its resource was removed.
        self.paused = 0.0  # This process has stood still for so many seconds since the call was sent.
        self.deferred = False  # Its values wait to be asked for, even if they would fit its own message.
        self.pulled = False  # The broker has asked for its values.
        self.chunks: Sequence[Sequence[Frame]] = ()  # A full broker drops these, and asks for them again later.
        self.reassembler: Reassembler | None = None
        self.spent: list[Frame] = []  # As each frame of the reply comes, one of these is freed for the next to reuse.
        self.done = False
        self.result: Header = {}
        self.received: list[Value] = []
        self.error: Error | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    @property
    def is_streaming(self) -> bool:
        """Whether its reply has begun, and goes on only as its caller asks for more."""
        return self.on_chunk is not None and "paced" in self.result

    def advance(self, event: CallEvent) -> None:
        self.state = TRANSITIONS[self.state][event]

    def finish(self, error: Error | None = None, event: CallEvent = FINISH) -> None:
        """Gives the caller its outcome, unless it has one already."""
        self.advance(event)
        if self.state is not WITHDRAWN:  # The rest of a withdrawn call's reply must still be read.
            self.reassembler = None
        if not self.done:
            self.error, self.values, self.chunks, self.make_whole, self.spent = error, (), (), None, []
            if self.on_done is not None:
                self.on_done(self)
            self.done = True
            self._pending.release()

    def finish_directly(self, result: Header, received: list[Value], error: Error | None) -> None:
        """`finish` for a caller who has read the reply itself. It may be done twice, and runs no callback."""
        self.result, self.received, self.values, self.on_done = result, received, (), None
        self.error, self.state, self.done = error, DONE, True
        try:  # noqa: SIM105 - This is on the path of every call.
            self._pending.release()
        except RuntimeError:
            pass

    def wait(self, seconds: float) -> bool:
        if not self.done and self._pending.acquire(timeout=max(seconds, 0)):
            self._pending.release()
        return self.done
