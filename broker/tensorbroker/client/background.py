"""Writes that go on after their call has returned, as `flush`, `close` and the next call see them."""

from collections import deque
from collections.abc import Callable

from tensorbroker._errors import Error, Finished
from tensorbroker.client.condition import Condition
from tensorbroker.protocol.client_session import Call


class Background:
    table: str | None = None  # that they go to; weights go to none

    def __init__(self) -> None:
        self.taken = self.settled = 0  # how far the writes have come, and how far the broker's answers
        self.failure: Error | None = None
        self.progress = Condition()
        self.in_flight: deque[Call] = deque()
        self._excused: tuple[type[Error] | None, int] = None, 0

    def flushed(self) -> Callable[[], bool]:
        """A condition that comes true when every write so far has been answered."""
        taken = self.taken
        return lambda: self.settled >= taken

    def hurry(self) -> None:
        """Someone is waiting for the writes."""

    def raise_failure(self) -> None:
        """Raises a failure once. Writes that were on their way by then may fail the same way in silence."""
        if (failure := self.failure) is not None:
            self.failure, self._excused = None, (type(failure), self.taken)
            raise type(failure)(*failure.args)

    def forgive_finish(self) -> None:
        """A new run has begun, so that the last one finished is no news."""
        if isinstance(self.failure, Finished):
            self.failure = None

    def blocker(self) -> Call | None:
        return next(iter(list(self.in_flight)), None)
