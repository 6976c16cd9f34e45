"""The one loop, of a broker or of a relay. It owns the sockets, and every other thread reaches it through its inbox."""

import abc
import contextlib
import dataclasses
import functools
import gc
import math
import queue
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import threadpoolctl
import zmq

from tensorbroker import _posix
from tensorbroker._errors import Error, Unauthorized, Unavailable
from tensorbroker.config.options import Config
from tensorbroker.monitor import metrics
from tensorbroker.monitor.http import HttpServer
from tensorbroker.monitor.loop_stats import LoopStats
from tensorbroker.monitor.query import Query, StatsCallback
from tensorbroker.monitor.routes import Sources
from tensorbroker.net.waker import Waker
from tensorbroker.protocol import Route, bundle
from tensorbroker.protocol.rights import Key
from tensorbroker.server.auth import Authenticator, Keyring
from tensorbroker.server.garbage import Freezer
from tensorbroker.server.publisher import Publisher
from tensorbroker.server.sockets import Sockets, binding
from tensorbroker.server.subscriptions import Gate
from tensorbroker.shm.offload import Offloader
from tensorbroker.shm.pool import Pool
from tensorbroker.wire import Frame

TURN = 0.002  # Seconds of reading one socket before the loop looks at anything else.
_BRISK, _HABIT = 0.0005, 8  # When so many turns have each come within so many seconds of the last, so will the next.
_NAP = 0.01  # Seconds for which a slow crowd's messages may gather. A turn's first costs several times the others.
_ZMQ_THREADS = 2  # They copy to and from the kernel, and encrypt. One alone bounds the fan-out of a model.
_PATIENCE = 5.0  # An HTTP request waits so many seconds for a loop that is stuck.


class Peer(Protocol):
    key: Key | None
    heard: float


class Handler(Protocol):
    """What serves the loop's clients: a broker's dispatcher, or a relay's proxy."""

    @property
    def connected(self) -> Mapping[Route, Peer]: ...

    def receive(self, route: Route, head: bytes, frames: Sequence[Frame], now: float, key: Key | None = None) -> None:
        """`key` is given for a route that is not connected. One that is keeps the key of its peer."""

    def closed(self, route: Route, now: float) -> None:
        """A connected client's socket has closed."""

    def turn_away(self, route: Route, error: Error) -> None:
        """Has the client say hello again. Unless the error is `Unauthorized`, its session may go on."""


class EventLoop(abc.ABC):
    """The sockets, the shared memory and the inbox. Making a loop binds its ports, and `run` serves until `stop`."""

    _handler: Handler
    _publisher: Publisher
    _loop_stats: LoopStats

    def __init__(self, config: Config) -> None:
        _posix.raise_descriptor_limit()
        _posix.keep_freed_memory()
        threadpoolctl.threadpool_limits(1)
        gc.callbacks.append(Freezer())
        self._inbox: deque[Callable[[], None]] = deque()
        self._stopping = False
        self._poller = zmq.Poller()
        with contextlib.ExitStack() as undo:
            self._waker = undo.enter_context(contextlib.closing(Waker()))
            self._claim(config, undo)
            self.config = self._listen(config, undo)
            self._pool = undo.enter_context(contextlib.closing(Pool(config.max_memory)))
            self._offloader = undo.enter_context(contextlib.closing(Offloader(self._pool, self._post)))
            self._open(undo)
            if self._auth:
                self._publisher.guard(Gate(self._auth.key_of, self._sockets.drop_subscribers))
            self._cleanup = undo.pop_all()
        gc.freeze()  # Otherwise each full collection would stall the loop on all that was imported and recovered.

    def stop(self, *_: object) -> None:
        self._stopping = True
        self._waker.wake()

    def run(self, ready: Callable[[Config], None]) -> None:
        with self._cleanup:
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, self.stop)
            self._loop_stats.begin(time.monotonic())
            self._http.start()
            ready(self.config)
            self._loop()
            self._drain()

    def _claim(self, config: Config, undo: contextlib.ExitStack) -> None:  # noqa: B027
        """Takes what must be this process's alone, before any port is bound."""

    @abc.abstractmethod
    def _open(self, undo: contextlib.ExitStack) -> None:
        """Makes what is behind the sockets, with `_handler`, `_publisher` and `_loop_stats`."""

    @abc.abstractmethod
    def _tick(self, now: float) -> None:
        """Does the work that is due a few times a second."""

    @abc.abstractmethod
    def _end_turn(self, ready: Mapping[Any, int], now: float) -> float:
        """Returns when the next turn must come, at the latest."""

    @abc.abstractmethod
    def _stats(self, query: Query, answer: StatsCallback, now: float) -> None:
        """Calls `answer` with the stats, in this turn or a later one."""

    def _can_sleep(self, now: float) -> bool:
        """Sends what is owed, and says whether nothing but another request could need this turn to end."""
        return False

    def _serves_slow_crowd(self) -> bool:
        """Whether all who have spoken lately do so seldom, and so would lose little by a nap."""
        return False

    def _problems(self) -> list[str]:
        """Why `/healthz` fails. It is called from HTTP's thread, and must not wait for the loop."""
        stuck = self._loop_stats.stuck_for(time.monotonic())
        return [f"the loop has not turned for {stuck:.0f} s"] if stuck > max(self.config.lease / 3, 1) else []

    def _drain(self) -> None:  # noqa: B027
        """Finishes what `stop` would otherwise cut short."""

    def _listen(self, config: Config, undo: contextlib.ExitStack) -> Config:
        self._context: zmq.Context[Any] = zmq.Context(_ZMQ_THREADS)
        undo.callback(self._context.destroy)
        changed = functools.partial(self._post, self._expel)
        self._auth = config.keys and Authenticator(self._context, Keyring(config.keys), changed)
        if self._auth:
            undo.callback(self._auth.close)
        self._sockets = Sockets(self._context, config, self._auth.socket_options if self._auth else {})
        undo.callback(self._sockets.close)
        with binding(config.http, "http"):
            sources = Sources(self._await_stats, self._metrics, self._problems)
            self._http = undo.enter_context(contextlib.closing(HttpServer(config.http, sources, config.http_token)))
        bind, pub = self._sockets.router_address, self._sockets.pub_address
        return dataclasses.replace(config, bind=bind, pub=pub, http=self._http.address)

    def _loop(self) -> None:
        sockets, poller, waker = self._sockets, self._poller, self._waker.fileno()
        for source in sockets.router, sockets.pub, sockets.monitor, waker:
            poller.register(source, zmq.POLLIN)
        next_tick = now = time.monotonic()
        deadline, brisk_turns = math.inf, 0
        while not self._stopping:
            due, ended = min(next_tick, deadline, sockets.next_due), now
            ready = dict(poller.poll(0 if due <= now else int((due - now) * 1000) + 1))
            self._loop_stats.begin(now := time.monotonic())
            gc.disable()  # A turn that makes many objects then pays for one collection after it, and not for dozens.
            if sockets.monitor in ready:
                sockets.read_monitor(now)
            if now >= sockets.next_due:
                for route in sockets.closed(self._handler.connected, now):
                    self._handler.closed(route, now)
                sockets.bind_again(now)
            if sockets.router in ready:
                brisk_turns = brisk_turns + 1 if now - ended < _BRISK and len(ready) == 1 else 0
                self._read_requests(lingering=brisk_turns > _HABIT and due - now > TURN)
            if sockets.pub in ready:
                self._publisher.read_subscriptions()
            if waker in ready:
                self._waker.clear()
                while self._inbox:
                    self._inbox.popleft()()
            if (now := time.monotonic()) >= next_tick:
                self._keep_time(now, late=now - next_tick)
                next_tick = now + min(0.25, self._publisher.lease / 10)
            deadline = min(self._end_turn(ready, now), self._publisher.flush(now))
            gc.enable()
            self._loop_stats.end(now := time.monotonic())
            if sockets.router in ready and now - ended < 2 * _NAP < deadline - now and self._serves_slow_crowd():
                time.sleep(_NAP)
                now, brisk_turns = time.monotonic(), 0

    def _keep_time(self, now: float, late: float) -> None:
        if late > self._publisher.lease / 4:  # The loop itself was paused, so the clients were not silent.
            for peer in self._handler.connected.values():
                peer.heard = now
        self._tick(now)
        self._publisher.beacon(now)
        self._pool.trim(now)
        self._offloader.sweep()

    def _read_requests(self, *, lingering: bool = False) -> None:
        """Reads what has come. A `lingering` turn also sleeps on this socket for more, which is cheaper than a poll."""
        sockets, connected, receive = self._sockets, self._handler.connected, self._handler.receive
        now = started = time.monotonic()
        message, slept, has_scopes = sockets.receive(), 0.0, self._auth and self._auth.has_scopes
        while message:
            route, head, frames = message
            if has_scopes:
                self._close_if_usurped(route, head, now)
            if route in connected:
                receive(route, head.bytes, frames, now)
            else:
                self._read_strange(route, head, frames, now)
            if (now := time.monotonic()) - started >= TURN:
                break
            if lingering and not self._inbox and self._can_sleep(now):
                message, before, now = sockets.receive(wait=True), now, time.monotonic()
                slept += now - before
            else:
                message = sockets.receive()
        if slept:
            self._loop_stats.discount(slept)

    def _read_strange(self, route: Route, head: zmq.Frame, frames: Sequence[Frame], now: float) -> None:
        """Reads a message from a connection that has no session. A relay's has none, and may carry a bundle."""
        if isinstance(route, tuple) or not head.bytes.startswith(bundle.TAG):
            self._admit(route, head, head.bytes, frames, now)
            return
        try:
            messages = bundle.unpack(head.bytes)
        except Error as error:
            self._handler.turn_away(route, error)
            return
        for via, own_head, own_frames in messages:
            if self._auth and self._auth.has_scopes:
                self._close_if_usurped((route, via), head, now)
            if (route, via) in self._handler.connected:
                self._handler.receive((route, via), own_head, own_frames, now)
            else:
                self._admit((route, via), head, own_head, own_frames, now)

    def _close_if_usurped(self, route: Route, source: zmq.Frame, now: float) -> None:
        """A peer may choose its routing id, and so take that of a connection whose closing has yet to be noticed."""
        peer = self._handler.connected.get(route)
        if peer is not None and peer.key is not None and peer.key.public != source.get("User-Id"):
            self._handler.closed(route, now)

    def _admit(self, route: Route, source: zmq.Frame, head: bytes, frames: Sequence[Frame], now: float) -> None:
        """Checks the key of a route that has no session, and passes on its message. `source` came over it."""
        key = self._auth.key_of(source) if self._auth else None
        if self._auth and key is None:
            self._handler.turn_away(route, _revoked())
            return
        self._handler.receive(route, head, frames, now, key)
        if route in self._handler.connected:
            self._sockets.watch(route, source)

    def _expel(self) -> None:
        """Ends the connections and the subscriptions of the clients whose key was revoked, or given other rights."""
        assert self._auth
        allowed, changed = self._auth.allowed, Unavailable("the rights of this client's key have changed")
        for route, key in [(route, peer.key) for route, peer in self._handler.connected.items()]:
            if key is not None and allowed.get(key.public) != key:
                self._handler.turn_away(route, changed if key.public in allowed else _revoked())
        self._sockets.drop_subscribers()

    def _post(self, work: Callable[[], None]) -> None:
        self._inbox.append(work)
        self._waker.wake()

    def _await_stats(self, query: Query) -> dict[str, Any]:
        """Asks the loop for the stats, from one of HTTP's threads."""

        def is_turning() -> bool:
            return not self._stopping and self._loop_stats.stuck_for(time.monotonic()) < _PATIENCE

        box: queue.SimpleQueue[dict[str, Any] | Error] = queue.SimpleQueue()
        if is_turning():
            self._post(lambda: self._stats(query, lambda outcome, _: box.put(outcome), time.monotonic()))
        while is_turning():
            with contextlib.suppress(queue.Empty):
                if isinstance(outcome := box.get(timeout=0.1), Error):
                    raise outcome
                return outcome
        raise Unavailable("the broker's loop did not answer")

    def _metrics(self) -> bytes:
        return metrics.render(self._await_stats(Query(limit=0)), healthy=not self._problems())


def _revoked() -> Unauthorized:
    return Unauthorized("this client's key has been revoked")
