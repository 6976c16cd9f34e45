"""What a process keeps for some weights, as their publisher and for its subscribers."""

import math
import threading
from collections import deque
from collections.abc import Callable

from tensorbroker.client.background import BackgroundWriter
from tensorbroker.client.connection import Connection
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.weights.subscription import Subscription
from tensorbroker.protocol import Call, Only


class Uploader(BackgroundWriter):
    """Sends large versions after `publish` has returned. A caller who holds `lock` adds one for the I/O thread.

    One is on its way and one may wait, which a newer one replaces. So a slow link costs the learner two snapshots
    between publishes and never a pause, and the broker always gets the newest in the end.
    """

    slow = True

    def __init__(
        self, connection: Connection, keep_owner: Callable[[], None], published: Callable[[Call], None]
    ) -> None:
        super().__init__(keep_owner)
        self.lock = threading.Lock()  # It is held from the claim of a version's number until the version is added.
        self._connection, self._published = connection, published
        self._waiting: deque[tuple[Call, int]] = deque(maxlen=1)
        self._newest = 0

    @property
    def pending(self) -> int | None:
        """The newest version that the broker has yet to get."""
        return None if self.is_idle else self._newest

    def add(self, call: Call) -> None:
        count, self._newest = self.queued + 1, call.header["version"]
        try:
            self._waiting.append((call, count))
        finally:
            self.queued = count
            self.hurry()

    def hurry(self) -> None:
        self._connection.post(self._send)

    def _send(self) -> None:
        """Runs on the I/O thread."""
        if self.in_flight or not self._waiting or self._connection.status.stopped:
            return
        call, count = self._waiting.pop()

        def finished(call: Call) -> None:
            self._published(call)
            self.in_flight.clear()
            if call.error is not None:
                self.fail(call.error)
            self.answered = count
            self.progress.notify()
            self.hurry()

        call.on_done = finished
        self.in_flight.append(call)
        self._connection.submit(call)


class WeightsState(ResourceState):
    """Any thread may ask for a subscription. The I/O thread runs the other methods."""

    kind = "weights"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection.registry, name)
        self.uploader = Uploader(connection, self.keep, self.published)
        self.writers.append(self.uploader)
        self._connection = connection
        self._subscriptions: dict[Only, Subscription] = {}

    def subscription(self, only: Only) -> Subscription:
        return self._subscriptions.setdefault(only, Subscription(self._connection, self.name, only))

    def published(self, call: Call) -> None:
        """This client's own subscribers know of its versions at once."""
        for subscription in list(self._subscriptions.values()) if call.error is None else ():
            subscription.learn({**call.result, "size": subscription.size} if subscription.only else call.result, [])

    def connected(self, same_data: bool) -> None:
        for subscription in list(self._subscriptions.values()):
            if not same_data:
                subscription.clear()
            subscription.connected()

    def disconnected(self) -> None:
        for subscription in list(self._subscriptions.values()):
            subscription.disconnected()

    def removed(self) -> None:
        for subscription in list(self._subscriptions.values()):
            subscription.clear()
            subscription.heard = -math.inf  # The next look must ask the broker.
