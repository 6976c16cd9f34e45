"""Follows the newest version of some weights.

While PUB is heard, asking whether there is a new version costs nothing, because the I/O thread knows. A subscriber
turns to ROUTER to wait, to fetch data that was not pushed, and whenever it may have missed a notice.
"""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorbroker._errors import Timeout, Unauthorized, Unavailable
from tensorbroker.client.connection import Connection
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import deadline_of
from tensorbroker.client.weights import load, scattering
from tensorbroker.client.weights.download import Download
from tensorbroker.client.weights.named_tensors import NamedTensors
from tensorbroker.client.weights.own_copy import NOTHING, Received, Stamp, stamp_of
from tensorbroker.client.weights.plan import Plan
from tensorbroker.client.weights.ranks import Ranks, may_be_sharded, ranks_of
from tensorbroker.client.weights.state import WeightsState
from tensorbroker.client.weights.subscription import IDLE, PUSHES, Subscription
from tensorbroker.protocol import BEACONS_PER_LEASE, GRACE, Call, integer, is_new
from tensorbroker.wire import Value, codec

_ECHO_WAIT = 2.0  # Seconds for which `push=True` waits to be sure that it will miss no push.
_PUSH_WAIT = 0.05
_SLOWEST_LINK = 50e6  # Bytes a second, below which a push is given up for a fetch.


@dataclass(frozen=True, slots=True)
class Version:
    """One version of some weights, in memory of its own."""

    version: int
    data: Any
    meta: Any


class _Local(NamedTuple):
    """What a subscriber has in one process. The lock is held while a target is filled."""

    connection: Connection
    weights: WeightsState
    subscription: Subscription
    lock: threading.Lock


class _Loaded(NamedTuple):
    """What a target holds. The watchers forget it when the target dies."""

    stamp: Stamp
    watchers: list[weakref.ref[Any]]
    ranks: Ranks | None
    plan: Plan | None


_NOT_LOADED = _Loaded(NOTHING, [], None, None)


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
        self._loaded: dict[tuple[int, ...], _Loaded] = {}
        self._state: _Local | None = None
        self._local()

    def load_into(
        self, target: Any, *, wait: bool = False, strict: bool = True, force: bool = False, timeout: float | None = None
    ) -> int | None:
        """Fills a module or a tree of arrays in place. Returns the version, or None if this target has the newest.

        With `wait`, it waits for a version that this target lacks. With `force`, the target counts as lacking all. With
        `strict=False`, only the keys that both have are loaded.

        With DTensors, as under FSDP2, every rank of their mesh must make this call.
        """
        local, deadline = self._local(), deadline_of(timeout)
        anchors = load.anchors(target)
        key = tuple(map(id, anchors))
        while True:
            have, watchers, ranks, plan = loaded = self._loaded.get(key, _NOT_LOADED)
            if ranks is None and may_be_sharded() and (ranks := ranks_of(target)):
                have = NOTHING  # The ranks may have loaded different versions before the target was sharded.
            stamp, tree = self._find(local, NOTHING if force else have, wait, deadline, ranks)
            if stamp == NOTHING:
                return None
            with local.lock:
                if self._loaded.get(key, _NOT_LOADED) is not loaded:  # Another thread filled the target first.
                    continue
                self._loaded.pop(key, None)  # An interrupt leaves the target to be loaded again.
                if ranks is not None:
                    scattering.load(ranks, target, tree, self._only, strict)
                    local.subscription.report(stamp)
                else:
                    assert tree is not None
                    limits = local.connection.status.limits
                    plan = load.load(target, tree, limits, self._only, strict, plan, again=bool(watchers))
                forget = functools.partial(self._loaded.pop, key)  # A dead reference calls this with itself.
                watchers = watchers or [weakref.ref(each, forget) for each in anchors]
                self._loaded[key] = _Loaded(stamp, watchers, ranks, plan)
                self.version = stamp[1]
                return stamp[1]

    def latest(self, min_version: int = 1, *, timeout: float | None = None) -> Version:
        """A copy of the newest version, once that is at least `min_version`."""
        local, least, deadline = self._begin(min_version, timeout)
        connection = local.connection
        found = self._fetch(local, NOTHING, least, True, deadline)
        assert found is not None
        tree, meta = (connection.decode(codec.copied(value)) for value in (found.tree, found.meta))
        self.version = found.stamp[1]
        return Version(self.version, load.select(tree, self._only), meta)

    def named_tensors(self, min_version: int = 1, *, timeout: float | None = None) -> NamedTensors:
        """The newest version, once that is at least `min_version`, as `(name, tensor)`, one at a time.

        The broker keeps that version until the iterator ends, is closed or is dropped. `timeout` bounds only the wait
        for the version.
        """
        local, least, deadline = self._begin(min_version, timeout)
        fetch = {"op": "weights.fetch", "name": self._name, "only": local.subscription.only, "min_version": least}
        download = Download(local.connection, fetch | {"wait": True}, deadline)

        def taken() -> None:
            self.version = download.stamp[1]
            local.subscription.report(download.stamp)

        return NamedTensors(local.connection, download, self._only, taken)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaded": {}, "_state": None}

    def _begin(self, min_version: int, timeout: float | None) -> tuple[_Local, int, float | None]:
        """Waits for any version that this client is still sending, since that is the newest."""
        local, least, deadline = self._local(), integer("min_version", min_version, least=0), deadline_of(timeout)
        uploader = local.weights.uploader
        local.connection.outwait(uploader, uploader.flushed(), deadline)
        return local, least, deadline

    def _find(
        self, local: _Local, have: Stamp, wait: bool, deadline: float | None, ranks: Ranks | None
    ) -> tuple[Stamp, Value | None]:
        """A version that is newer than `have`, or `NOTHING`. Among `ranks`, only the first gets its data."""
        if ranks is None:
            found = self._newer(local, have, wait, deadline)
            return (found.stamp, found.tree) if found else (NOTHING, None)
        own: list[tuple[Stamp, Value | None]] = []

        def find() -> Stamp:
            own.append(self._find(local, have, wait, deadline, None))
            return own[0][0]

        lineage, version = ranks.first(find)
        return own[0] if own else ((lineage, version), None)

    def _local(self) -> _Local:
        connection = self._connector.connection
        if self._state is None or self._state.connection is not connection:
            weights = connection.resource(WeightsState, self._name)
            subscription = weights.subscribe(tuple(sorted(set(self._only or ()))), self._push)
            leave = functools.partial(weights.unsubscribe, subscription, self._push)
            weakref.finalize(self, _post_while_open, connection, leave).atexit = False
            self._state = _Local(connection, weights, subscription, threading.Lock())
            if self._push:
                _await_echo(connection, subscription)
        return self._state

    def _newer(self, local: _Local, have: Stamp, wait: bool, deadline: float | None) -> Received | None:
        status, subscription, now = local.connection.status, local.subscription, time.monotonic()
        informed = now - subscription.heard < 1.5 * status.lease / BEACONS_PER_LEASE
        cut_off = status.epoch is not None and (not status.online or status.silence(now) > GRACE)
        if not wait and subscription.state is IDLE:
            local.connection.post(subscription.listen)
        if wait and informed and subscription.state is PUSHES:  # The next push may come before a fetch could.
            subscription.changed.wait(lambda: subscription.newest > have, min(_PUSH_WAIT, (deadline or math.inf) - now))
        if informed or cut_off:
            held = subscription.held
            if held is not None and held.stamp > have:  # A late push may be of older weights, which only ROUTER knows.
                return subscription.taken(held)
            del held  # Otherwise it would last through the wait, and through the download of the next version.
            if not wait and (cut_off or not is_new(subscription.newest, have)):
                if status.silence(now) > status.patience:
                    raise Unavailable(status.describe_silence())
                return None
        if wait or status.epoch is None:
            return self._fetch(local, have, 1, wait, deadline)
        with contextlib.suppress(Timeout):  # The broker has just gone silent, and an actor goes on with what it has.
            return self._fetch(local, have, 1, False, now)
        return None

    def _fetch(self, local: _Local, have: Stamp, least: int, wait: bool, deadline: float | None) -> Received | None:
        subscription, pushed = local.subscription, local.subscription.state is PUSHES
        asked = {"op": "weights.fetch", "name": self._name, "only": subscription.only, "have": have, "wait": wait}
        while True:
            fields = {
                "min_version": least,
                "base": subscription.copy.base(),
                "held": subscription.held_stamp,
                "pushed": pushed,
            }
            call = Call(asked | fields, deadline=deadline)
            call.on_download = call.on_done = subscription.fetched
            call.private = False
            stamp = stamp_of(local.connection.run(call).result)
            if not (wait or is_new(stamp, have)):
                return None
            if pushed and not call.received and subscription.held_stamp != stamp:
                left = math.inf if deadline is None else deadline + GRACE / 2 - time.monotonic()
                _await_push(subscription, stamp, min(0.5 + call.result["size"] / _SLOWEST_LINK, left))
            if "bases" in call.result:
                found = subscription.copy.patch(call.result, call.received, local.connection.status.limits)
            else:
                found = Received(stamp, *call.received) if call.received else subscription.held
            if found is not None and found.stamp >= stamp and is_new(found.stamp, have, least):
                return subscription.taken(found)
            pushed, found = False, None


def _post_while_open(connection: Connection, work: Callable[[], None]) -> None:
    if not connection.status.stopped:  # A forked child must not wake its parent's thread.
        connection.post(work)


def _await_echo(connection: Connection, subscription: Subscription) -> None:
    """PUB says nothing to a client whose key is refused, or is for other namespaces. Its first call says why."""
    status, give_up = connection.status, time.monotonic() + _ECHO_WAIT
    status.changed.wait_until(lambda: status.epoch or status.refusal, _ECHO_WAIT)
    if not (status.is_outside or isinstance(status.refusal, Unauthorized)):
        subscription.changed.wait_until(lambda: subscription.state is PUSHES, give_up - time.monotonic())


def _await_push(subscription: Subscription, stamp: Stamp, seconds: float) -> None:
    """A pushed version's data comes with its notice, so once PUB has told of it there is no push left to wait for."""
    subscription.changed.wait_until(lambda: subscription.announced >= stamp, seconds)
