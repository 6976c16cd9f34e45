"""A condition variable whose notifier takes no lock, so that Ctrl-C in a waiter cannot wedge the I/O thread."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable


class Condition:
    def __init__(self) -> None:
        self._waiters: deque[threading.Lock] = deque()

    def notify(self) -> None:
        with contextlib.suppress(IndexError):
            while self._waiters:
                self._waiters.popleft().release()

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Waits for one notification, unless the condition holds already. Returns whether it holds."""
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.append(waiter)
        if condition() or not waiter.acquire(timeout=max(seconds, 0)):
            with contextlib.suppress(ValueError):
                self._waiters.remove(waiter)
        return bool(condition())

    def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        """Waits for as many notifications as it takes, but no longer than that."""
        give_up = time.monotonic() + seconds
        while (left := give_up - time.monotonic()) > 0 and not self.wait(condition, left):
            pass
