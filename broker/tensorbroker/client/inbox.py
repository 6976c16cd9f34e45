"""Work for the I/O thread: what other threads have posted, and its timers. Posting takes no lock."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from tensorbroker.net.waker import Waker
from tensorbroker.protocol import Call

Work = Callable[[], None]


class Inbox:
    """Any thread may post, and a finalizer too. Only the I/O thread takes work out, and sets timers."""

    def __init__(self) -> None:
        self.posted: deque[Call | Work] = deque()
        self.waker = Waker()
        self._woken = False
        self._timers: dict[Work, float] = {}

    def post(self, work: Call | Work) -> None:
        """Has the thread send a call, or run a function."""
        self.posted.append(work)
        self.wake_once()

    def retract(self, work: Work) -> None:
        """Takes back a function, as far as the thread has not run it yet."""
        while work in list(self.posted):
            with contextlib.suppress(ValueError, IndexError, RuntimeError):  # The thread has just taken some.
                self.posted.remove(work)

    def ensure_timer(self, delay: float, work: Work) -> None:
        """Has the thread run a function after a while, unless it will anyway."""
        if work not in self._timers:
            self.post(lambda: self.later(min(time.monotonic() + delay, self._timers.get(work, math.inf)), work))

    def wake_once(self) -> None:
        if not self._woken:
            try:
                self._woken = True
                self.waker.wake()
            except BaseException:  # Ctrl-C may have come before the wake.
                self._woken = False
                raise

    # Everything below runs on the I/O thread.

    @property
    def due(self) -> float:
        return min(self._timers.values(), default=math.inf)

    def later(self, when: float, work: Work) -> None:
        self._timers[work] = when

    def note_woken(self) -> None:
        self.waker.clear()
        self._woken = False

    def take(self) -> Iterator[Call | Work]:
        """What has been posted so far."""
        with contextlib.suppress(IndexError):  # A caller has retracted some.
            for _ in range(len(self.posted)):
                yield self.posted.popleft()

    def run_timers(self, now: float) -> None:
        for work in [work for work, when in self._timers.items() if when <= now]:
            del self._timers[work]
            work()
