"""The one loop. It owns the sockets and the core, and everything else reaches it through its inbox."""

import contextlib
import dataclasses
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import threadpoolctl
import zmq
from zmq.utils.monitor import parse_monitor_message

from tensorbroker import _posix
from tensorbroker._errors import Error
from tensorbroker.memory.pool import Pool
from tensorbroker.protocol import transport
from tensorbroker.protocol.address import Address
from tensorbroker.protocol.doorbell import Doorbell
from tensorbroker.server import publisher
from tensorbroker.server.config import Config
from tensorbroker.server.dispatcher import Dispatcher
from tensorbroker.server.http import HttpServer
from tensorbroker.wire.limits import CHUNK
from tensorbroker.wire.value import Frame

_TURN = 0.01  # seconds of requests before the loop looks at anything else
_PROBES = 0.0, 0.002, 0.02, 0.2, 1.0  # ROUTER learns of a closed socket a little after its monitor does


class Server:
    """Binds when it is made. `run` serves until `stop`."""

    def __init__(self, config: Config) -> None:
        _posix.raise_descriptor_limit()
        threadpoolctl.threadpool_limits(1)
        with contextlib.ExitStack() as undo:
            context: zmq.Context[Any] = zmq.Context()
            undo.callback(context.destroy)
            options = {"backlog": 4096, "maxmsgsize": 2 * max(config.limits.header_bytes, CHUNK), "rcvhwm": 64}
            # MANDATORY reports a peer that is gone or full. The mark is far above what a client's window allows.
            self._router = transport.open_socket(
                context, zmq.ROUTER, ipv6=config.bind.is_ipv6, router_mandatory=1, sndhwm=1 << 16, linger=200, **options
            )
            self._pub = transport.open_socket(
                context, zmq.XPUB, ipv6=config.pub.is_ipv6, sndhwm=publisher.HIGH_WATER_MARK, **options
            )
            self._monitor = self._router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            undo.callback(self._router.disable_monitor)
            bind, pub = _bind(self._router, config.bind), _bind(self._pub, config.pub)
            with _binding(config.http, "http"):
                self._http = undo.enter_context(HttpServer(config.http, self._snapshot))
            self.config = dataclasses.replace(config, bind=bind, pub=pub, http=self._http.address)
            self._pool = undo.enter_context(contextlib.closing(Pool(config.max_memory)))
            self._doorbell = undo.enter_context(contextlib.closing(Doorbell()))
            self._dispatcher = Dispatcher(self.config, self._pool, self._send, self._announce, time.monotonic())
            self._cleanup = undo.pop_all()
        self._publisher = publisher.Publisher(self._pub, self._dispatcher.engine, self._dispatcher.epoch)
        self._inbox: deque[Callable[[], None]] = deque()
        self._routes: dict[int, bytes] = {}  # by descriptor, which is all that the monitor tells of a closed socket
        self._probes: list[tuple[float, bytes]] = []
        self._stopping = False

    def stop(self, *_: object) -> None:
        self._stopping = True
        self._doorbell.ring()

    def run(self, ready: Callable[[Config], None]) -> None:
        with self._cleanup:
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, self.stop)
            self._http.start()
            ready(self.config)
            self._loop()

    def _loop(self) -> None:
        dispatcher, lease = self._dispatcher, self.config.lease
        poller = zmq.Poller()
        for source in self._router, self._pub, self._monitor, self._doorbell.fileno():
            poller.register(source, zmq.POLLIN)
        tick = min(0.25, lease / 10)
        next_tick = next_beacon = now = time.monotonic()
        while not self._stopping:
            due = min(next_tick, dispatcher.engine.next_deadline, self._probes[0][0] if self._probes else next_tick)
            ready = dict(poller.poll(max(0, int((due - now) * 1000) + 1)))
            if self._monitor in ready:
                self._read_monitor()
            if self._router in ready:
                self._read_requests()
            if self._pub in ready:
                self._publisher.read_subscriptions()
            if self._doorbell.fileno() in ready:
                self._doorbell.clear()
                while self._inbox:
                    self._inbox.popleft()()
            now = time.monotonic()
            self._probe(now)
            dispatcher.engine.expire(now)
            if now >= next_tick:
                if now - next_tick > lease / 4:  # it was we who were paused, not the clients who were silent
                    dispatcher.roster.forgive(now)
                next_tick = now + tick
                dispatcher.roster.expire(now)
                self._pool.trim(now)
            if now >= next_beacon:
                next_beacon = now + lease / 10
                self._publisher.beacon()
            dispatcher.flush(now)

    def _read_requests(self) -> None:
        dispatcher = self._dispatcher
        now = started = time.monotonic()
        while now - started < _TURN and (message := transport.receive(self._router)):
            route, now = message[0].bytes, time.monotonic()
            known = route in dispatcher.roster.connected
            dispatcher.receive(route, message[1].bytes, message[2:], now)
            if not known and route in dispatcher.roster.connected:
                self._routes[int(message[1].get(zmq.SRCFD))] = route

    def _read_monitor(self) -> None:
        while message := transport.receive(self._monitor):
            descriptor = parse_monitor_message([frame.bytes for frame in message])["value"]
            if route := self._routes.get(descriptor):
                self._probes += ((time.monotonic() + delay, route) for delay in _PROBES)
        self._probes.sort()

    def _probe(self, now: float) -> None:
        """A descriptor may have been reused already, so only a failed send proves that a client is gone."""
        while self._probes and self._probes[0][0] <= now:
            if session := self._dispatcher.roster.connected.get(self._probes.pop(0)[1]):
                self._dispatcher.tell(session, {"op": "pong"}, now)

    def _send(self, frames: Sequence[Frame]) -> bool:
        try:
            transport.send(self._router, frames, borrow=True)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def _announce(self, namespace: str, name: str) -> None:
        self._publisher.read_subscriptions()
        self._publisher.announce(namespace, name, time.monotonic())

    def _snapshot(self) -> dict[str, Any]:
        """Called from HTTP threads."""
        answer: Future[dict[str, Any]] = Future()
        self._inbox.append(lambda: answer.set_result(self._dispatcher.stats(time.monotonic())))
        self._doorbell.ring()
        return answer.result(timeout=5)


def _bind(endpoint: transport.Socket, address: Address) -> Address:
    with _binding(address, "tcp"):
        host = address.host if address.is_ipv6 else socket.gethostbyname(address.host)
        endpoint.bind(address._replace(host=host).url())
    return Address.parse(endpoint.getsockopt_string(zmq.LAST_ENDPOINT))


@contextlib.contextmanager
def _binding(address: Address, scheme: str) -> Iterator[None]:
    try:
        yield
    except (zmq.ZMQError, OSError) as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Error(f"cannot listen on {address.url(scheme)}: {reason}") from None
