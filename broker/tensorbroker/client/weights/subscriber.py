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
from tensorbroker.client.connection import Connection
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.weights import load as targets
from tensorbroker.client.weights.subscription import NOTHING, Snapshot, Stamp, Subscription, stamp_of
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

    connection: Connection
    subscription: Subscription
    lock: threading.Lock = field(default_factory=threading.Lock)


class Subscriber:
    """Made by `weights.subscribe`.

    while True:
        subscriber.load_into(policy)  # next to free when there is nothing new
        act(policy)
    """

    def __init__(self, connector: Connector, name: str, only: tuple[str, ...] | None, push: bool | None) -> None:
        self.version: int | None = None
        """The version last loaded, or None before the first."""
        self._connector, self._name, self._only, self._push = connector, name, only, push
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
                targets.load(target, snapshot.tree, local.connection.io.session.limits, self._only)
                forget = functools.partial(_forget, self._loaded, key)
                self._loaded[key] = snapshot.stamp, watchers or [weakref.ref(anchor, forget) for anchor in anchors]
                self.version = snapshot.stamp[1]
                return self.version
        return None

    def latest(self, min_version: int = 1, *, timeout: float | None = None) -> Version:
        """A copy of the newest version, once that is at least `min_version`."""
        local, least, deadline = self._local(), integer("min_version", min_version, least=0), deadline_of(timeout)
        uploader = uploader_of(local.connection, self._name)
        if uploader.pending is not None:  # this client's own version is the newest
            local.connection.wait(
                functools.partial(uploader.progress.wait, uploader.flushed()), uploader.blocker, deadline
            )
        snapshot = self._fetch(local, NOTHING, least, True, deadline)
        assert snapshot is not None
        tree, meta = (local.connection.decode(codec.copied(value)) for value in snapshot[1:])
        self.version = snapshot.stamp[1]
        return Version(self.version, targets.select(tree, self._only), meta)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaded": {}, "_state": None}

    def _stamp_of(self, key: tuple[int, ...]) -> Stamp:
        return self._loaded.get(key, (NOTHING,))[0]

    def _local(self) -> _Local:
        connection = self._connector.connection
        if self._state is None or self._state.connection is not connection:
            key = self._name, tuple(sorted(set(self._only or ())))
            subscription, added = connection.state(("feed", *key), lambda: Subscription(*key)), threading.Event()
            connection.io.post(functools.partial(connection.io.subscriptions.add, subscription, self._push))
            connection.io.post(added.set)
            self._state = _Local(connection, subscription)
            give_up = time.monotonic() + _ECHO_WAIT
            while self._push and (left := give_up - time.monotonic()) > 0:
                if added.wait(left) and subscription.changed.wait(lambda: subscription.is_pushed, left):
                    break
        return self._state

    def _newer(self, local: _Local, have: Stamp, wait: bool, deadline: float | None) -> Snapshot | None:
        io, subscription, now = local.connection.io, local.subscription, time.monotonic()
        informed = now - subscription.heard < 1.5 * io.heartbeat.lease / BEACONS_PER_LEASE
        cut_off = io.epoch is not None and (not io.session.online or io.heartbeat.silence(now) > GRACE)
        if not (wait or subscription.listens):
            io.post(functools.partial(io.subscriptions.listen, subscription))
        if wait and informed and subscription.is_pushed:  # the next may well come before it is worth asking for
            subscription.changed.wait(lambda: subscription.newest > have, min(_PUSH_WAIT, (deadline or math.inf) - now))
        if informed or cut_off:
            held = subscription.held
            if held is not None and held.stamp > have:
                return self._taken(local, held)
            del held  # or it would last through the wait and the download of the next
            if not wait and (cut_off or subscription.newest in (have, NOTHING)):
                if io.heartbeat.silence(now) > io.heartbeat.patience:
                    raise Unavailable(io.describe_silence())
                return None
        if wait or io.epoch is None:
            return self._fetch(local, have, 1, wait, deadline)
        with contextlib.suppress(Timeout):  # the broker has just gone silent: an actor goes on with what it has
            return self._fetch(local, have, 1, False, now)
        return None

    def _fetch(
        self, local: _Local, have: Stamp, min_version: int, wait: bool, deadline: float | None
    ) -> Snapshot | None:
        subscription, pushed = local.subscription, local.subscription.is_pushed
        asked = {
            "op": "weights.fetch",
            "name": self._name,
            "only": subscription.only,
            "have": have,
            "min_version": min_version,
        }
        while True:
            call = Call({**asked, "held": subscription.held_stamp, "wait": wait, "pushed": pushed}, deadline=deadline)
            call.on_download = call.on_done = functools.partial(local.connection.io.subscriptions.learn, subscription)
            call.private = False
            stamp = stamp_of(local.connection.run(call).result)
            if stamp in (have, NOTHING) and not wait:
                return None
            if call.received:
                found: Snapshot | None = Snapshot(stamp, *call.received)
            elif pushed and subscription.held_stamp != stamp:
                found = _await_push(subscription, stamp, 0.5 + call.result["size"] / _SLOWEST_LINK)
            else:
                found = subscription.held
            if found is not None and have != found.stamp >= stamp and found.stamp[1] >= min_version:
                return self._taken(local, found)
            pushed, found = False, None

    def _taken(self, local: _Local, snapshot: Snapshot) -> Snapshot:
        subscription, io = local.subscription, local.connection.io
        if subscription.unread <= 1 and not subscription.keeps_up:
            subscription.keeps_up = True
            io.post(functools.partial(io.subscriptions.review, subscription))
        subscription.unread, subscription.loaded = 0, snapshot.stamp
        io.session.loaded[self._name] = snapshot.stamp
        if not io.will_report:
            io.post(io.report_loads)
        return snapshot


def _await_push(subscription: Subscription, stamp: Stamp, seconds: float) -> Snapshot | None:
    """A pushed version's data comes with its notice, so once PUB has told of it there is no push left to wait for."""
    give_up = time.monotonic() + seconds
    while (left := give_up - time.monotonic()) > 0 and not subscription.changed.wait(
        lambda: subscription.announced >= stamp, left
    ):
        pass
    return subscription.held


def _forget(loaded: dict[tuple[int, ...], Any], key: tuple[int, ...], _: object) -> None:
    loaded.pop(key, None)
