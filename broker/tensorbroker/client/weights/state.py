"""What a process keeps for some weights, as their publisher and for its subscribers."""

import math
import threading

from tensorbroker.client.connection import Connection
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.weights.own_copy import NOTHING, Stamp, stamp_of
from tensorbroker.client.weights.subscription import Subscription
from tensorbroker.client.weights.uploader import Uploader
from tensorbroker.protocol import Only
from tensorbroker.wire import Header


class WeightsState(ResourceState):
    """Any thread may `subscribe`, and read `newest`. The I/O thread runs the other methods."""

    kind = "weights"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection.registry, name)
        self.uploader = Uploader(connection, self, self._learn)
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

    def _learn(self, notice: Header) -> None:
        """This client's own subscribers know of its versions at once."""
        self._published = max(self._published, stamp_of(notice))
        for each in list(self._subscriptions.values()):
            each.learn({**notice, "size": each.size} if each.only else notice, [])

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
        self.uploader.forget_base()
        for subscription in list(self._subscriptions.values()):
            subscription.clear()
            subscription.heard = -math.inf  # The next look must ask the broker.
