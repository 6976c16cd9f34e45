"""The PUB socket: each version's data to the subscribers that want it pushed, and a notice to the rest.

PUB drops what a slow subscriber has no room for, so notices repeat as a beacon, and whoever missed a version
fetches it over ROUTER. It is an XPUB, to learn which topics have subscribers.
"""

import math
import time
from collections.abc import Callable

from tensorbroker._errors import Invalid
from tensorbroker.net import transport
from tensorbroker.protocol import PUSH_LIMIT, Topic, WeightsVersion
from tensorbroker.protocol.topics import BEACONS_PER_LEASE, DATA, ECHO, NOTICE
from tensorbroker.wire import header, multipart

Name = tuple[str, str]  # The name of a namespace, and of some weights in it.


class Publisher:
    """The topics that have subscribers, and the time of the next beacon."""

    def __init__(
        self, socket: transport.Socket, newest: Callable[[Name], WeightsVersion | None], epoch: str, lease: float
    ) -> None:
        """`newest` returns None while the version is unknown, and subscribers are then told nothing."""
        self.epoch, self.lease = epoch, lease
        self.topics: dict[Name, set[Topic]] = {}
        self._socket, self._newest = socket, newest
        self._next_beacon = self._announced = -math.inf

    def read_subscriptions(self) -> None:
        while message := transport.receive(self._socket):
            event = message[0].bytes
            try:
                topic = Topic.decode(event[1:])
            except Invalid:
                continue
            name = topic.namespace, topic.name
            topics = self.topics.setdefault(name, set())
            if event[0] == 1 and topic.epoch == self.epoch and topic.channel in (DATA, NOTICE, ECHO):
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
            notice = version.notice(topic.only)
            if topic.channel == DATA and version.covers(topic.only) and notice["size"] <= PUSH_LIMIT:
                manifest, messages = multipart.split(version.part(topic.only), lambda _: False)
                frames = [frame for message in messages for frame in message]
                head, pushed = _pack({**notice, "values": manifest}), True
                transport.send(self._socket, [topic.encode(), head, *frames], borrow=True)
            else:
                self._notify(topic, version)
        return pushed

    def beacon(self, now: float) -> None:
        if now < self._next_beacon <= now + self.lease:  # A relay's lease may since have shrunk to its broker's.
            return
        self._next_beacon = now + self.lease / BEACONS_PER_LEASE
        for name, topics in self.topics.items():
            for topic in topics:
                self._notify(topic, self._newest(name))

    def _notify(self, topic: Topic, version: WeightsVersion | None) -> None:
        if version is not None:
            transport.send(self._socket, [topic.encode(), _pack(version.notice(topic.only))])


def _pack(notice: header.Header) -> bytes:
    return header.pack({**notice, "sent": time.monotonic()})
