"""The PUB socket: each version's data to the subscribers that want it pushed, and a notice to the rest.

PUB drops what a slow subscriber has no room for, so notices repeat as a beacon, and whoever missed a version
fetches it over ROUTER. It is an XPUB, to learn which topics have subscribers.
"""

import math
import time

from tensorbroker._errors import Invalid
from tensorbroker.core.engine import Engine
from tensorbroker.core.recorder import Announce
from tensorbroker.core.weights import PUSH_LIMIT, Weights
from tensorbroker.protocol import transport
from tensorbroker.protocol.topics import BEACONS_PER_LEASE, DATA, ECHO, NOTICE, Topic
from tensorbroker.wire import cargo, header


class Publisher:
    def __init__(self, socket: transport.Socket, engine: Engine, epoch: str, lease: float) -> None:
        self._socket, self._engine, self._epoch = socket, engine, epoch
        self._topics: set[Topic] = set()
        self._lease = lease
        self._next_beacon = self._announced = -math.inf

    def read_subscriptions(self) -> None:
        while message := transport.receive(self._socket):
            event = message[0].bytes
            try:
                topic = Topic.decode(event[1:])
            except Invalid:
                continue
            if event[0] != 1 or topic.epoch != self._epoch:
                self._topics.discard(topic)
            elif topic.channel == ECHO:  # tells that subscriber that its earlier subscriptions are in force
                self._notify(topic)
            elif topic.channel in (DATA, NOTICE):
                self._topics.add(topic)

    def announce(self, version: Announce, now: float) -> None:
        self.read_subscriptions()
        soon = min(self._lease / BEACONS_PER_LEASE, 1.0)
        if now - self._announced < soon:  # a burst, whose last notice a slow subscriber may have no room for
            self._next_beacon = min(self._next_beacon, now + soon)
        self._announced = now
        namespace, name, notice, values = version
        data = Topic(self._epoch, DATA, namespace, name)
        if data in self._topics and notice["size"] <= PUSH_LIMIT and (weights := self._weights(namespace, name)):
            manifest, messages = cargo.load(values, lambda _: False)
            frames = [frame for message in messages for frame in message]
            head = _pack({**notice, "values": manifest})
            transport.send(self._socket, [data.encode(), head, *frames], borrow=True)
            weights.pushes.add(1, now)
        else:
            transport.send(self._socket, [data.encode(), _pack(notice)])
        transport.send(self._socket, [data._replace(channel=NOTICE).encode(), _pack(notice)])

    def beacon(self, now: float) -> None:
        if now < self._next_beacon:
            return
        self._next_beacon = now + self._lease / BEACONS_PER_LEASE
        for topic in self._topics:
            self._notify(topic)

    def _notify(self, topic: Topic) -> None:
        weights = self._weights(topic.namespace, topic.name)
        notice = weights.notice if weights else {"stamp": None, "size": 0}
        transport.send(self._socket, [topic.encode(), _pack(notice)])

    def _weights(self, namespace: str, name: str) -> Weights | None:
        found = self._engine.namespaces.get(namespace)
        return found.weights(name) if found else None


def _pack(notice: header.Header) -> bytes:
    return header.pack({**notice, "sent": time.monotonic()})
