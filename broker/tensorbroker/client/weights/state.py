"""What a process keeps for some weights, as their publisher and for its subscribers."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator

from tensorbroker._errors import Finished, Timeout, quote
from tensorbroker.client.background import BackgroundWriter
from tensorbroker.client.connection import Connection
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.weights.subscription import NOTHING, Stamp, Subscription, stamp_of
from tensorbroker.protocol import GRACE, Call, Only


class Uploader(BackgroundWriter):
    """Sends large versions after `publish` has returned. A caller who has its `turn` adds one for the I/O thread.

    One is on its way and one may wait, which a newer one replaces. So a slow link costs the learner two snapshots
    between publishes and never a pause, and the broker always gets the newest in the end.
    """

    slow = True

    def __init__(self, connection: Connection, state: "WeightsState") -> None:
        super().__init__(state.keep)
        self._connection, self._state = connection, state
        self._claiming = threading.RLock()  # It is held from the claim of a version's number until that is added.
        self._waiting: deque[tuple[Call, int]] = deque(maxlen=1)
        self._newest = self._last_removal = 0

    @property
    def pending(self) -> int | None:
        """The newest version that the broker has yet to get."""
        return None if self.is_idle else self._newest

    @contextlib.contextmanager
    def turn(self, deadline: float | None) -> Iterator[None]:
        seconds = -1 if deadline is None else min(max(deadline - time.monotonic(), 0) + GRACE, threading.TIMEOUT_MAX)
        try:
            if not self._claiming.acquire(timeout=seconds):
                raise Timeout(f"another thread is still publishing weights {quote(self._state.name)}")
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # This thread does not hold it, after a timeout or a Ctrl-C.
                self._claiming.release()

    def add(self, call: Call, claim: Call) -> None:
        connection, call.removals = self._connection, claim.removals
        with self.adding:
            connection.require_open()
            count, self._newest = self.queued + 1, call.header["version"]
            try:
                self._waiting.append((call, count))
            finally:
                self.queued = count
                self.hurry()
            if connection.status.stopped:  # A signal handler has closed the client just now.
                connection.require_open()
        if connection.writes_through:
            connection.flush(self, None)

    def hurry(self) -> None:
        self._connection.post(self._send)

    def _send(self) -> None:
        """Runs on the I/O thread."""
        if self.in_flight:
            self._connection.expedite(self.in_flight[0])
        if self.in_flight or not self._waiting or self._connection.status.stopped:
            return
        call, count = self._waiting.pop()

        def finished(call: Call) -> None:
            self._state.published(call)
            self.in_flight.clear()
            if call.error is not None:
                self.fail(call.error)
            self.answered = count
            self.progress.notify()
            self.hurry()

        call.on_done = finished
        self.in_flight.append(call)
        if call.removals < self._last_removal:  # The version got its number in a run that is over.
            call.finish(self._outdated())
        else:
            self._connection.submit(call)

    def removed(self, removals: int) -> None:
        """The broker hears of the withdrawal before it gets any chunk that it asks for from now on."""
        self._last_removal = removals
        for call in list(self.in_flight):
            self._connection.withdraw(call, self._outdated())

    def _outdated(self) -> Finished:
        return Finished(f"weights {quote(self._state.name)} were removed while this version was on its way")


class WeightsState(ResourceState):
    """Any thread may `subscribe`, and read `newest`. The I/O thread runs the other methods."""

    kind = "weights"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection.registry, name)
        self.uploader = Uploader(connection, self)
        self.writers.append(self.uploader)
        self._connection, self._published = connection, NOTHING
        self._subscriptions: dict[Only, Subscription] = {}
        self._subscribing = threading.Lock()  # It guards that dict, and each subscription's list of subscribers.

    @property
    def newest(self) -> Stamp:
        """The newest version that this client has published or heard of."""
        return max([self._published, *(subscription.newest for subscription in list(self._subscriptions.values()))])

    def subscribe(self, only: Only, push: bool | None) -> Subscription:
        with self._subscribing:
            subscription = self._subscriptions.setdefault(only, Subscription(self._connection, self.name, only))
            subscription.subscribers.append(push)
        self._connection.post(subscription.subscribers_changed)
        return subscription

    def unsubscribe(self, subscription: Subscription, push: bool | None) -> None:
        with self._subscribing:
            subscription.subscribers.remove(push)
            if not subscription.subscribers:
                del self._subscriptions[subscription.only]
        subscription.subscribers_changed()

    def published(self, call: Call) -> None:
        """This client's own subscribers know of its versions at once."""
        if call.error is None:
            self._published = max(self._published, stamp_of(call.result))
            for each in list(self._subscriptions.values()):
                each.learn({**call.result, "size": each.size} if each.only else call.result, [])

    def connected(self, same_data: bool) -> None:
        if not same_data:
            self.removed()
        for subscription in list(self._subscriptions.values()):
            subscription.connected()

    def disconnected(self) -> None:
        for subscription in list(self._subscriptions.values()):
            subscription.disconnected()

    def removed(self) -> None:
        self._published = NOTHING
        for subscription in list(self._subscriptions.values()):
            subscription.clear()
            subscription.heard = -math.inf  # The next look must ask the broker.
