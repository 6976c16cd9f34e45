"""Follows the newest version of some weights.

While PUB is heard, asking whether there is a new version costs nothing: the I/O thread knows. A subscriber turns to
ROUTER to wait, to fetch data that was not pushed, and whenever it may have missed a notice.
"""

import contextlib
import functools
import math
import threading
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

from tensorbroker._errors import Invalid, Timeout, Unavailable
from tensorbroker.client.connection import Channel
from tensorbroker.client.lifecycle import Connection
from tensorbroker.client.options import deadline_of
from tensorbroker.client.weights import load as targets
from tensorbroker.client.weights.subscription import NOTHING, Feed, Snapshot, Stamp, stamp_of
from tensorbroker.client.weights.uploader import uploader_of
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.heartbeat import GRACE
from tensorbroker.protocol.settings import integer
from tensorbroker.protocol.topics import BEACONS_PER_LEASE
from tensorbroker.wire import codec

_ECHO_WAIT = 2.0  # seconds for which `push=True` waits to be sure that it will miss no push
_PUSH_WAIT = 0.05
_SLOWEST_LINK = 50e6  # bytes a second, below which a push is given up for a fetch


@dataclass(frozen=True, slots=True)
class Version:
    """One version of some weights, in memory of its own."""

    version: int
    data: Any
    meta: Any


@dataclass
class _Local:
    """A subscriber's state in one process."""

    channel: Channel
    feed: Feed
    lock: threading.Lock = field(default_factory=threading.Lock)


class Subscriber:
    """Made by `weights.subscribe`.

    while True:
        subscriber.load_into(policy)  # next to free when there is nothing new
        act(policy)
    """

    def __init__(self, connection: Connection, name: str, only: tuple[str, ...] | None, push: bool | None) -> None:
        self.version: int | None = None
        """The version last loaded, or None before the first."""
        self._connection, self._name, self._only, self._push = connection, name, only, push
        self._loaded: dict[tuple[int, ...], tuple[Stamp, list[weakref.ref[Any]]]] = {}
        self._state: _Local | None = None
        self._local()

    def load_into(self, target: Any, *, wait: bool = False, timeout: float | None = None) -> int | None:
        """Fills a module or a tree of arrays in place. Returns the version, or None if this target has the newest.

        With `wait`, it waits for a version that this target lacks.
        """
        local, deadline = self._local(), deadline_of(timeout)
        anchors = targets.anchors(target)
        if not anchors:
            raise Invalid(f"the target must be a module or a tree of arrays, not a {type(target).__name__}")
        key = tuple(map(id, anchors))
        while snapshot := self._newer(local, self._stamp_of(key), wait, deadline):
            with local.lock:
                have = self._stamp_of(key)
                if have[0] == snapshot.stamp[0] and have >= snapshot.stamp:  # another thread came first
                    continue
                _, watchers = self._loaded.pop(key, (None, None))  # an interrupt leaves it to be loaded again
                targets.load(target, snapshot.tree, local.channel.link.outbox.limits, self._only)
                forget = functools.partial(_forget, self._loaded, key)
                self._loaded[key] = snapshot.stamp, watchers or [weakref.ref(anchor, forget) for anchor in anchors]
                self.version = snapshot.stamp[1]
                return self.version
        return None

    def latest(self, min_version: int = 1, *, timeout: float | None = None) -> Version:
        """A copy of the newest version, once that is at least `min_version`."""
        local, least, deadline = self._local(), integer("min_version", min_version, least=0), deadline_of(timeout)
        uploader = uploader_of(local.channel, self._name)
        if uploader.pending is not None:  # this client's own version is the newest
            local.channel.wait(
                functools.partial(uploader.progress.wait, uploader.flushed()), uploader.blocker, deadline
            )
        snapshot = self._fetch(local, NOTHING, least, True, deadline)
        assert snapshot is not None
        tree, meta = (local.channel.decode(codec.copied(value)) for value in snapshot[1:])
        self.version = snapshot.stamp[1]
        return Version(self.version, targets.select(tree, self._only), meta)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaded": {}, "_state": None}

    def _stamp_of(self, key: tuple[int, ...]) -> Stamp:
        return self._loaded.get(key, (NOTHING,))[0]

    def _local(self) -> _Local:
        channel = self._connection.channel
        if self._state is None or self._state.channel is not channel:
            key = self._name, tuple(sorted(set(self._only or ())))
            feed, added = channel.state(("feed", *key), lambda: Feed(*key)), threading.Event()
            channel.link.post(functools.partial(channel.link.feeds.add, feed, self._push))
            channel.link.post(added.set)
            self._state = _Local(channel, feed)
            give_up = time.monotonic() + _ECHO_WAIT
            while self._push and (left := give_up - time.monotonic()) > 0:
                if added.wait(left) and feed.changed.wait(lambda: feed.is_pushed, left):
                    break
        return self._state

    def _newer(self, local: _Local, have: Stamp, wait: bool, deadline: float | None) -> Snapshot | None:
        link, feed, now = local.channel.link, local.feed, time.monotonic()
        informed = now - feed.heard < 1.5 * link.pulse.lease / BEACONS_PER_LEASE
        cut_off = link.epoch is not None and (not link.outbox.online or link.pulse.silence(now) > GRACE)
        if not (wait or feed.listens):
            link.post(functools.partial(link.feeds.listen, feed))
        if wait and informed and feed.is_pushed:  # the next may well come before it is worth asking for
            feed.changed.wait(lambda: feed.newest > have, min(_PUSH_WAIT, (deadline or math.inf) - now))
        if informed or cut_off:
            held = feed.held
            if held is not None and held.stamp > have:
                return self._taken(local, held)
            del held  # or it would last through the wait and the download of the next
            if not wait and (cut_off or feed.newest in (have, NOTHING)):
                if link.pulse.silence(now) > link.pulse.patience:
                    raise Unavailable(link.describe_silence())
                return None
        if wait or link.epoch is None:
            return self._fetch(local, have, 1, wait, deadline)
        with contextlib.suppress(Timeout):  # the broker has just gone silent: an actor goes on with what it has
            return self._fetch(local, have, 1, False, now)
        return None

    def _fetch(
        self, local: _Local, have: Stamp, min_version: int, wait: bool, deadline: float | None
    ) -> Snapshot | None:
        feed, pushed = local.feed, local.feed.is_pushed
        asked = {"op": "weights.fetch", "name": self._name, "only": feed.only, "have": have, "min_version": min_version}
        while True:
            call = Call({**asked, "held": feed.held_stamp, "wait": wait, "pushed": pushed}, deadline=deadline)
            call.on_download = call.on_done = functools.partial(local.channel.link.feeds.learn, feed)
            call.private = False
            stamp = stamp_of(local.channel.run(call).result)
            if stamp in (have, NOTHING) and not wait:
                return None
            if call.received:
                found: Snapshot | None = Snapshot(stamp, *call.received)
            elif pushed and feed.held_stamp != stamp:
                found = _await_push(feed, stamp, 0.5 + call.result["size"] / _SLOWEST_LINK)
            else:
                found = feed.held
            if found is not None and have != found.stamp >= stamp and found.stamp[1] >= min_version:
                return self._taken(local, found)
            pushed, found = False, None

    def _taken(self, local: _Local, snapshot: Snapshot) -> Snapshot:
        feed, link = local.feed, local.channel.link
        if feed.unread <= 1 and not feed.keeps_up:
            feed.keeps_up = True
            link.post(functools.partial(link.feeds.review, feed))
        feed.unread, feed.loaded = 0, snapshot.stamp
        link.outbox.loaded[self._name] = snapshot.stamp
        if not link.will_report:
            link.post(link.report_loads)
        return snapshot


def _await_push(feed: Feed, stamp: Stamp, seconds: float) -> Snapshot | None:
    """A pushed version's data comes with its notice, so once PUB has told of it there is no push left to wait for."""
    give_up = time.monotonic() + seconds
    while (left := give_up - time.monotonic()) > 0 and not feed.changed.wait(lambda: feed.announced >= stamp, left):
        pass
    return feed.held


def _forget(loaded: dict[tuple[int, ...], Any], key: tuple[int, ...], _: object) -> None:
    loaded.pop(key, None)
