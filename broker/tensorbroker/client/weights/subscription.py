"""The SUB socket, and what a client knows of each weights that it subscribes to. Only the I/O thread changes it."""

import math
import secrets
import time
from typing import TYPE_CHECKING, NamedTuple

import zmq

from tensorbroker._errors import Invalid
from tensorbroker.client.condition import Signal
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
    from tensorbroker.client.io_thread import Link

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


class Feed:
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
        self.changed = Signal()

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


class Feeds:
    def __init__(self, link: "Link") -> None:
        self._link = link
        self._feeds: dict[tuple[str, Only], Feed] = {}
        self._address: Address | None = None
        self.socket: transport.Socket | None = None
        self._epoch = ""
        self._least_delay = math.inf
        self._asked = 0.0  # when we last asked for an echo

    def learn(self, feed: Feed, call: Call) -> None:
        """Takes in what ROUTER said. At the start of a download, that frees the version which it replaces."""
        if call.error is None:
            if stamp_of(call.result) == NOTHING:
                feed.clear()
            feed.learn(call.result, call.received)
            self.review(feed)

    def published(self, name: str, call: Call) -> None:
        """This client's own subscribers know at once."""
        for feed in self._feeds.values():
            if feed.name == name and call.error is None:
                feed.learn({**call.result, "size": feed.size} if feed.only else call.result, [])
                self.review(feed)

    def add(self, feed: Feed, push: bool | None) -> None:
        feed.wish = max(feed.wish, push, key=[False, None, True].index)
        if (feed.name, feed.only) not in self._feeds:
            self._feeds[feed.name, feed.only] = feed
            self._subscribe(feed)
        self.review(feed)

    def listen(self, feed: Feed) -> None:
        if not feed.listens:
            feed.listens = True
            self._subscribe(feed)

    def clear(self, name: str | None = None) -> None:
        """Drops what we hold of some weights, or of all, so that the next look asks the broker."""
        for feed in (feed for feed in self._feeds.values() if name in (None, feed.name)):
            feed.clear()
            feed.heard = -math.inf

    def connect(self, address: Address, epoch: str) -> None:
        same_data = epoch == self._epoch
        self._address, self._epoch, self._least_delay = address, epoch, math.inf
        for feed in self._feeds.values():
            if not same_data:
                feed.clear()
            self._subscribe(feed)
            self.review(feed)

    def disconnect(self) -> None:
        if self.socket is not None:
            self._link.poller.unregister(self.socket)
            self.socket.close()
        self.socket = self._address = None
        for feed in self._feeds.values():
            feed.heard, feed.subscribed = -math.inf, False

    def review(self, feed: Feed) -> None:
        """Turns pushes on or off. Unasked, they go to those who keep up with a small model that they cannot map."""
        largest = SHARED if self._link.sharing.mappings else SMALL_MODEL
        wanted = 0 < feed.size < largest and feed.keeps_up if feed.wish is None else feed.wish
        if wanted:
            self.listen(feed)
        if self.socket is not None and wanted != feed.subscribed:
            feed.subscribed = wanted
            joined, left = (DATA, NOTICE) if wanted else (NOTICE, DATA)
            self.socket.set(zmq.SUBSCRIBE, self._topic(joined, feed).encode())
            self.socket.set(zmq.UNSUBSCRIBE, self._topic(left, feed).encode())
            self._request_echo(feed)

    def read(self, now: float) -> None:
        while self.socket is not None and (message := transport.receive(self.socket)):
            topic, notice = Topic.decode(message[0].bytes), headers.unpack(message[1].bytes)
            arrival = multipart.Arrival(notice.get("values", ()), self._link.outbox.limits, _no_segments)
            arrival.add(message[2:])
            feed = self._feeds[topic.name, topic.only]
            feed.heard = time.monotonic() if self._is_on_time(notice) else -math.inf
            feed.learn(notice, arrival.unload(bytearray))
            feed.announced = max(feed.announced, stamp_of(notice))
            if stamp_of(notice) == NOTHING != feed.newest:  # deleted, unless this notice is merely late
                feed.heard = -math.inf
            if topic == feed.echo:
                self.socket.set(zmq.UNSUBSCRIBE, topic.encode())
                feed.echo = None
            elif feed.echo is not None and now - self._asked > 1:  # PUB had no room for it
                self._request_echo(feed)
            self.review(feed)
            feed.changed.notify()

    def _is_on_time(self, notice: Header) -> bool:
        """A notice that has waited in a buffer may have newer ones behind it, or have crowded them out."""
        delay: float = time.monotonic() - notice["sent"]  # plus the gap between the two clocks, which drifts
        self._least_delay = min(delay, self._least_delay + _DRIFT)
        return delay - self._least_delay < _LATE

    def _subscribe(self, feed: Feed) -> None:
        if self._address is None:
            return
        self._link.outbox.loaded[feed.name] = feed.loaded
        self._link.report_loads()
        feed.listens |= self._link.sharing.relayed  # a relay learns from the topics which keys its host follows
        if not feed.listens:
            return
        if self.socket is None:
            self.socket = transport.open_socket(
                self._link.context,
                zmq.SUB,
                ipv6=self._address.is_ipv6,
                rcvhwm=8,
                sndhwm=0,
                reconnect_ivl_max=5000,
                **self._link.options.security,
            )
            self.socket.connect(self._address.url())
            self._link.poller.register(self.socket, zmq.POLLIN)
        self.socket.set(zmq.SUBSCRIBE, self._topic(NOTICE, feed).encode())
        self._request_echo(feed)

    def _request_echo(self, feed: Feed) -> None:
        assert self.socket is not None
        if feed.echo is not None:
            self.socket.set(zmq.UNSUBSCRIBE, feed.echo.encode())
        feed.echo, self._asked = self._topic(ECHO, feed)._replace(token=secrets.token_hex(6)), time.monotonic()
        self.socket.set(zmq.SUBSCRIBE, feed.echo.encode())

    def _topic(self, channel: str, feed: Feed) -> Topic:
        return Topic(self._epoch, channel, self._link.options.namespace, feed.name, only=feed.only)


def _no_segments(name: str, size: int) -> Frame:
    raise Invalid("PUB carries no segments")
