"""Writes that go on after their call has returned, as `flush`, `close` and the next call see them."""

import threading
from collections import deque
from collections.abc import Callable

from tensorbroker._errors import Error, Finished, fresh
from tensorbroker.client.condition import Condition
from tensorbroker.protocol import Call


class BackgroundWriter:
    """How far some writes have come. Callers advance `queued`, and the I/O thread owns `answered` and `in_flight`."""

    slow = False
    """Whether the writes may take long to send, so that a read does not wait for them."""

    def __init__(self, keep_owner: Callable[[], None]) -> None:
        self.queued = self.answered = 0
        self.failure: Error | None = None
        self.progress = Condition()
        self.in_flight: deque[Call] = deque()
        self.adding = threading.RLock()  # A signal handler that closes the client may interrupt the lock's holder.
        self._keep_owner = keep_owner
        self._excused: tuple[type[Error] | None, int] = None, 0

    @property
    def is_idle(self) -> bool:
        return self.answered >= self.queued

    def flushed(self) -> Callable[[], bool]:
        """A condition that comes true when every write so far has been answered."""
        queued = self.queued
        return lambda: self.answered >= queued

    def seal(self) -> None:
        """Waits for the caller who is adding a write, if one is. Later ones will find the connection sealed."""
        with self.adding:
            pass

    def hurry(self) -> None:
        """Sends the writes without lingering, since someone waits for them."""

    def unblock(self, deadline: float | None) -> None:
        """Does what the client can for writes that a broker holds back."""

    def removed(self, removals: int) -> None:
        """Runs on the I/O thread when the resource is gone, with the session's count of removals."""

    def oldest_call(self) -> Call | None:
        return next(iter(list(self.in_flight)), None)

    def fail(self, error: Error) -> None:
        """Keeps the first failure until someone asks, even if the resource is deleted meanwhile."""
        self.failure = self.failure or error
        self._keep_owner()

    def excuse(self, failure: Error) -> None:
        """The user has been told of a failure, so the writes now on their way may fail the same way in silence."""
        if self.failure is None or type(self.failure) is type(failure):
            self.failure, self._excused = None, (type(failure), self.queued)

    def raise_failure(self) -> None:
        if (failure := self.failure) is not None:
            self.excuse(failure)
            raise fresh(failure)

    def forgive_finish(self) -> None:
        """The user has begun a new run, or has seen an iterator stop, and so need not hear that the last finished."""
        if isinstance(self.failure, Finished):
            self.failure = None
