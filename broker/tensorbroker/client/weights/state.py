"""What a process keeps for some weights, as their publisher and for its subscribers."""

import math

from tensorbroker.client.connection import Connection
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.weights.subscription import Subscription
from tensorbroker.client.weights.uploader import Uploader
from tensorbroker.protocol.call import Call
from tensorbroker.protocol.weights_version import Only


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
