"""The PUB socket: each version's data to the subscribers that want it pushed, and a notice to the rest.

PUB drops what a slow subscriber has no room for, so notices repeat as a beacon, and whoever missed a version
fetches it over ROUTER. It is an XPUB, to learn which topics have subscribers.

A subscriber has room for only a few messages, so that it pins few versions. A burst of small ones would overrun that
however fast it read, so each waits a moment for room before it is dropped.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

import zmq

from tensorbroker.net import transport
from tensorbroker.protocol import Topic, WeightsVersion
from tensorbroker.protocol.topics import BEACONS_PER_LEASE, DATA, ECHO, NOTICE
from tensorbroker.server.subscriptions import Gate, Subscriptions
from tensorbroker.wire import SMALL, Value, header, multipart

Name = tuple[str, str]  # The name of a namespace, and of some weights in it.

_PATIENCE = 0.05  # Seconds. ZeroMQ then leaves that subscriber out until it reads, so a stalled one costs this once.
_AT_ONCE = 512


class Publisher:
    """The topics that have subscribers, what has yet to be sent to them, and the time of the next beacon."""

    def __init__(
        self, socket: transport.Socket, newest: Callable[[Name], WeightsVersion | None], epoch: str, lease: float
    ) -> None:
        """`newest` returns None while the version is unknown, and subscribers are then told nothing."""
        self.epoch, self.lease = epoch, lease
        self.topics: dict[Name, set[Topic]] = {}
        self._socket, self._newest = socket, newest
        self._subscriptions = Subscriptions(socket, None)
        self._next_beacon = self._announced = -math.inf
        self._outbox: OrderedDict[Topic, tuple[WeightsVersion, bool]] = OrderedDict()  # The flag is set for a push.
        self._blocked = math.inf  # The first of those has waited for room since then.

    def guard(self, gate: Gate) -> None:
        """Holds subscribers to their keys. The socket must be in manual mode, and not have been read yet."""
        self._subscriptions = Subscriptions(self._socket, gate)

    def read_subscriptions(self) -> None:
        for topic, is_wanted in self._subscriptions.changes():
            name = topic.namespace, topic.name
            topics = self.topics.setdefault(name, set())
            if is_wanted and topic.epoch == self.epoch and topic.channel in (DATA, NOTICE, ECHO):
                topics.add(topic)
                if topic.channel == ECHO:  # The echo tells a subscriber that its earlier subscriptions are in force.
                    self._notify(topic, self._newest(name))
            else:
                topics.discard(topic)
            if not topics:
                del self.topics[name]

    def announce(self, name: Name, version: WeightsVersion, now: float) -> bool:
        """Returns whether the data was pushed to anyone."""
        self.read_subscriptions()
        soon = min(self.lease / BEACONS_PER_LEASE, 1.0)
        if now - self._announced < soon:  # A slow subscriber may have no room for the last notice of a burst.
            self._next_beacon = min(self._next_beacon, now + soon)
        self._announced, pushed = now, False
        for topic in sorted(self.topics.get(name, ()), key=lambda topic: topic.channel != DATA):
            push = topic.channel == DATA and version.push(topic.only) is not None
            self._outbox[topic], pushed = (version, push), pushed or push
        self.flush(now)
        return pushed

    def beacon(self, now: float) -> None:
        if now < self._next_beacon <= now + self.lease:  # A relay's lease may since have shrunk to its broker's.
            return
        self._next_beacon = now + self.lease / BEACONS_PER_LEASE
        for name, topics in self.topics.items():
            for topic in topics:
                self._notify(topic, self._newest(name))

    def flush(self, now: float) -> float:
        """Sends what it can, in order, and returns when to call it again."""
        for _ in range(min(len(self._outbox), _AT_ONCE)):
            topic, (version, push) = next(iter(self._outbox.items()))
            notice, values = (push and version.push(topic.only)) or (version.notice(topic.only), ())
            drop = now >= self._blocked + _PATIENCE or (push and notice["size"] >= 4 * SMALL)
            try:
                self._send(topic, notice, values, drop=drop)
            except zmq.Again:
                self._blocked = min(self._blocked, now)
                return now + 0.0005
            self._blocked = math.inf
            del self._outbox[topic]
        return 0.0 if self._outbox else math.inf

    def _notify(self, topic: Topic, version: WeightsVersion | None) -> None:
        if version is not None:
            self._outbox.setdefault(topic, (version, False))

    def _send(self, topic: Topic, notice: header.Header, values: Sequence[Value], *, drop: bool) -> None:
        """Raises `zmq.Again` if any subscriber has no room, unless it may `drop` the message for those."""
        frames = []
        if values:
            notice["values"], messages = multipart.split(values, lambda _: False)
            frames = [frame for message in messages for frame in message]
        self._socket.set(zmq.XPUB_NODROP, not drop)
        head = header.pack({**notice, "sent": time.monotonic()})
        transport.send(self._socket, [topic.encode(), head, *frames], borrow=True)
