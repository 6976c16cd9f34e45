"""The SUB socket, and what a client knows of each weights that it subscribes to. Only the I/O thread changes it."""

import math
import secrets
import time
from typing import TYPE_CHECKING, NamedTuple

import zmq

from tensorbroker._errors import Invalid
from tensorbroker.client.condition import Condition
from tensorbroker.net import transport
from tensorbroker.net.address import Address
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.topics import DATA, ECHO, NOTICE, Topic
from tensorbroker.protocol.weights_version import Only
from tensorbroker.shm.pool import SHARED
from tensorbroker.wire import header as headers
from tensorbroker.wire import multipart
from tensorbroker.wire.header import Header
from tensorbroker.wire.value import Frame, Value

if TYPE_CHECKING:
    from tensorbroker.client.io_thread import IoThread

SMALL_MODEL = 8 << 20

_LATE, _DRIFT = 0.25, 0.001  # seconds

Stamp = tuple[int, int]
"""Lineage and version."""

NOTHING: Stamp = (0, 0)


class Snapshot(NamedTuple):
    stamp: Stamp
    tree: Value
    meta: Value


def stamp_of(notice: Header) -> Stamp:
    lineage, version = notice["stamp"] or NOTHING
    return lineage, version


class Subscription:
    """Shared by a client's subscribers to the same keys of the same weights."""

    def __init__(self, name: str, only: Only) -> None:
        self.name, self.only = name, only
        self.loaded = NOTHING  # the last that a subscriber took
        self.newest = NOTHING  # the newest version that we have heard of, by any path
        self.size = 0
        self.held: Snapshot | None = None  # its data, if we have it
        self.announced = NOTHING  # the newest that PUB has told of: no push for it is still to come
        self.heard = -math.inf  # when PUB last spoke, unless that left us in doubt
        self.unread = 0  # versions since a subscriber last took one
        self.keeps_up = True
        self.wish: bool | None = False  # the strongest `push=` among the subscribers
        self.listens = False  # to PUB, which is of no use until it is polled or pushed: ROUTER answers a wait
        self.subscribed = False  # to the data topic
        self.echo: Topic | None = None  # set until the broker confirms our subscriptions
        self.changed = Condition()

    @property
    def is_pushed(self) -> bool:
        return self.subscribed and self.echo is None

    @property
    def held_stamp(self) -> Stamp | None:
        return held.stamp if (held := self.held) else None

    def clear(self) -> None:
        self.held, self.newest, self.announced, self.size = None, NOTHING, NOTHING, 0

    def learn(self, notice: Header, values: list[Value]) -> None:
        stamp = stamp_of(notice)
        if stamp > self.newest:
            self.held, self.newest, self.size = None, stamp, notice["size"]
            self.unread += 1
            self.keeps_up &= self.unread <= 2
        if values and stamp == self.newest:
            self.held = Snapshot(stamp, *values)


class Subscriptions:
    def __init__(self, io: "IoThread") -> None:
        self._io = io
        self._subscriptions: dict[tuple[str, Only], Subscription] = {}
        self._address: Address | None = None
        self.socket: transport.Socket | None = None
        self._epoch = ""
        self._least_delay = math.inf
        self._asked = 0.0  # when we last asked for an echo

    def learn(self, subscription: Subscription, call: Call) -> None:
        """Takes in what ROUTER said. At the start of a download, that frees the version which it replaces."""
        if call.error is None:
            if stamp_of(call.result) == NOTHING:
                subscription.clear()
            subscription.learn(call.result, call.received)
            self.review(subscription)

    def published(self, name: str, call: Call) -> None:
        """This client's own subscribers know at once."""
        for subscription in self._subscriptions.values():
            if subscription.name == name and call.error is None:
                subscription.learn({**call.result, "size": subscription.size} if subscription.only else call.result, [])
                self.review(subscription)

    def add(self, subscription: Subscription, push: bool | None) -> None:
        subscription.wish = max(subscription.wish, push, key=[False, None, True].index)
        if (subscription.name, subscription.only) not in self._subscriptions:
            self._subscriptions[subscription.name, subscription.only] = subscription
            self._subscribe(subscription)
        self.review(subscription)

    def listen(self, subscription: Subscription) -> None:
        if not subscription.listens:
            subscription.listens = True
            self._subscribe(subscription)

    def clear(self, name: str | None = None) -> None:
        """Drops what we hold of some weights, or of all, so that the next look asks the broker."""
        for subscription in (
            subscription for subscription in self._subscriptions.values() if name in (None, subscription.name)
        ):
            subscription.clear()
            subscription.heard = -math.inf

    def connect(self, address: Address, epoch: str) -> None:
        same_data = epoch == self._epoch
        self._address, self._epoch, self._least_delay = address, epoch, math.inf
        for subscription in self._subscriptions.values():
            if not same_data:
                subscription.clear()
            self._subscribe(subscription)
            self.review(subscription)

    def disconnect(self) -> None:
        if self.socket is not None:
            self._io.poller.unregister(self.socket)
            self.socket.close()
        self.socket = self._address = None
        for subscription in self._subscriptions.values():
            subscription.heard, subscription.subscribed = -math.inf, False

    def review(self, subscription: Subscription) -> None:
        """Turns pushes on or off. Unasked, they go to those who keep up with a small model that they cannot map."""
        largest = SHARED if self._io.shm.mappings else SMALL_MODEL
        wanted = (
            0 < subscription.size < largest and subscription.keeps_up
            if subscription.wish is None
            else subscription.wish
        )
        if wanted:
            self.listen(subscription)
        if self.socket is not None and wanted != subscription.subscribed:
            subscription.subscribed = wanted
            joined, left = (DATA, NOTICE) if wanted else (NOTICE, DATA)
            self.socket.set(zmq.SUBSCRIBE, self._topic(joined, subscription).encode())
            self.socket.set(zmq.UNSUBSCRIBE, self._topic(left, subscription).encode())
            self._request_echo(subscription)

    def read(self, now: float) -> None:
        while self.socket is not None and (message := transport.receive(self.socket)):
            topic, notice = Topic.decode(message[0].bytes), headers.unpack(message[1].bytes)
            reassembler = multipart.Reassembler(notice.get("values", ()), self._io.session.limits, _no_segments)
            reassembler.add(message[2:])
            subscription = self._subscriptions[topic.name, topic.only]
            subscription.heard = time.monotonic() if self._is_on_time(notice) else -math.inf
            subscription.learn(notice, reassembler.finish(bytearray))
            subscription.announced = max(subscription.announced, stamp_of(notice))
            if stamp_of(notice) == NOTHING != subscription.newest:  # deleted, unless this notice is merely late
                subscription.heard = -math.inf
            if topic == subscription.echo:
                self.socket.set(zmq.UNSUBSCRIBE, topic.encode())
                subscription.echo = None
            elif subscription.echo is not None and now - self._asked > 1:  # PUB had no room for it
                self._request_echo(subscription)
            self.review(subscription)
            subscription.changed.notify()

    def _is_on_time(self, notice: Header) -> bool:
        """A notice that has waited in a buffer may have newer ones behind it, or have crowded them out."""
        delay: float = time.monotonic() - notice["sent"]  # plus the gap between the two clocks, which drifts
        self._least_delay = min(delay, self._least_delay + _DRIFT)
        return delay - self._least_delay < _LATE

    def _subscribe(self, subscription: Subscription) -> None:
        if self._address is None:
            return
        self._io.session.loaded[subscription.name] = subscription.loaded
        self._io.report_loads()
        subscription.listens |= self._io.shm.relayed  # a relay learns from the topics which keys its host follows
        if not subscription.listens:
            return
        if self.socket is None:
            self.socket = transport.open_socket(
                self._io.context,
                zmq.SUB,
                ipv6=self._address.is_ipv6,
                rcvhwm=8,
                sndhwm=0,
                reconnect_ivl_max=5000,
                **self._io.options.security,
            )
            self.socket.connect(self._address.url())
            self._io.poller.register(self.socket, zmq.POLLIN)
        self.socket.set(zmq.SUBSCRIBE, self._topic(NOTICE, subscription).encode())
        self._request_echo(subscription)

    def _request_echo(self, subscription: Subscription) -> None:
        assert self.socket is not None
        if subscription.echo is not None:
            self.socket.set(zmq.UNSUBSCRIBE, subscription.echo.encode())
        subscription.echo, self._asked = (
            self._topic(ECHO, subscription)._replace(token=secrets.token_hex(6)),
            time.monotonic(),
        )
        self.socket.set(zmq.SUBSCRIBE, subscription.echo.encode())

    def _topic(self, channel: str, subscription: Subscription) -> Topic:
        return Topic(self._epoch, channel, self._io.options.namespace, subscription.name, only=subscription.only)


def _no_segments(name: str, size: int) -> Frame:
    raise Invalid("PUB carries no segments")
