"""The broker's ROUTER and PUB sockets, and which clients' connections have closed."""

import contextlib
import heapq
import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from tensorbroker._errors import Error, log
from tensorbroker.config.options import Config
from tensorbroker.net import transport
from tensorbroker.net.address import Address
from tensorbroker.net.resolver import resolve
from tensorbroker.net.transport import VIA
from tensorbroker.protocol import Route
from tensorbroker.wire import CHUNK, Frame, header

_PINNED = 4  # A stalled subscriber pins at most so many versions.
_PROBES = 0.0, 0.002, 0.02, 0.2, 1.0  # ROUTER learns of a closed socket a little after its monitor does.
_PROBE = header.pack({"op": "pong"})
_PROBES_AT_ONCE = 128
_LONGEST_VIA = 16
_SLOWEST_BIND = 1.0  # The pause between tries to bind again doubles up to so many seconds.


class Sockets:
    """The two sockets, and the routes to probe because the monitor saw their descriptors close."""

    def __init__(self, context: zmq.Context[Any], config: Config, security: dict[str, Any]) -> None:
        options = {"backlog": 4096, "maxmsgsize": 2 * max(config.limits.header_bytes, CHUNK), "rcvhwm": 64, **security}
        with binding(config.bind, "tcp"):
            bind = resolve(config.bind)
        with binding(config.pub, "tcp"):
            pub = resolve(config.pub)
        # MANDATORY reports a peer that is gone or full. The mark is far above what a client's window allows.
        self.router = transport.open_socket(
            context,
            zmq.ROUTER,
            ipv6=bind.is_ipv6,
            router_mandatory=1,
            sndhwm=1 << 16,
            linger=200,
            rcvtimeo=1,
            **options,
        )
        self.pub = transport.open_socket(
            context, zmq.XPUB, ipv6=pub.is_ipv6, sndhwm=_PINNED, xpub_manual=int(bool(security)), **options
        )
        self.router_address, self.pub_address = _bind(self.router, bind), _bind(self.pub, pub)
        self.monitor = transport.open_monitor(self.router, zmq.EVENT_DISCONNECTED, "router-monitor")
        self._routes: dict[int, Route] = {}  # The monitor names a closed socket only by its descriptor.
        self._probes: list[tuple[float, int, Route]] = []  # This is a heap.
        self._ties = itertools.count()
        self._next_bind, self._bind_pause = math.inf, 0.0  # The first is finite while PUB has no port.

    @property
    def next_due(self) -> float:
        return min(self._probes[0][0], self._next_bind) if self._probes else self._next_bind

    def receive(self, *, wait: bool = False) -> tuple[Route, zmq.Frame, list[zmq.Frame]] | None:
        """The next message's route, header and frames. With `wait`, it may be up to a millisecond in coming."""
        message = transport.receive_routed(self.router, wait)
        if message is not None:
            route, head, frames = message
            if frames and len(head) <= _LONGEST_VIA and (via := head.bytes).startswith(VIA):
                return (route, via), frames[0], frames[1:]
        return message

    def send(self, route: Route, frames: Sequence[Frame]) -> bool:
        """Returns False if that peer is gone, or has stopped reading."""
        try:
            transport.send(self.router, [*route, *frames] if type(route) is tuple else [route, *frames], borrow=True)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def watch(self, route: Route, hello: zmq.Frame) -> None:
        self._routes[int(hello.get(zmq.SRCFD))] = route

    def read_monitor(self, now: float) -> None:
        for message in itertools.islice(iter(lambda: transport.receive(self.monitor), None), _PROBES_AT_ONCE):
            descriptor = parse_monitor_message([frame.bytes for frame in message])["value"]
            if route := self._routes.get(descriptor):
                for delay in _PROBES:
                    heapq.heappush(self._probes, (now + delay, next(self._ties), route))

    def closed(self, connected: Collection[Route], now: float) -> Iterator[Route]:
        """The routes whose connection has closed. Descriptors are reused, so only a failed send proves that."""
        left = _PROBES_AT_ONCE
        while left and self._probes and self._probes[0][0] <= now:
            route, left = heapq.heappop(self._probes)[2], left - 1
            if isinstance(route, bytes):
                if route in connected and not self.send(route, [_PROBE]):
                    yield route
            elif not self.send(route[0], [_PROBE]):
                yield from [other for other in connected if type(other) is tuple and other[0] == route[0]]

    def drop_subscribers(self) -> None:
        """Drops all of them, since ZeroMQ cannot close one. Those whose key is still allowed connect again."""
        if self._next_bind == math.inf:
            self.pub.unbind(self.pub_address.url())
            self._next_bind, self._bind_pause = 0.0, _SLOWEST_BIND / 1024

    def bind_again(self, now: float) -> None:
        """ZeroMQ frees PUB's port a moment after it is unbound, and Windows only once its connections are over."""
        if now >= self._next_bind:
            try:
                _bind(self.pub, self.pub_address)
                self._next_bind = math.inf
            except Error as error:
                if self._bind_pause == _SLOWEST_BIND / 2:
                    log.warning("%s; subscribers fetch their weights until it can", error)
                self._bind_pause = min(2 * self._bind_pause, _SLOWEST_BIND)
                self._next_bind = now + self._bind_pause

    def close(self) -> None:
        self.router.disable_monitor()


def _bind(endpoint: transport.Socket, address: Address) -> Address:
    with binding(address, "tcp"):
        endpoint.bind(address.url())
    return Address.parse(endpoint.getsockopt_string(zmq.LAST_ENDPOINT))


@contextlib.contextmanager
def binding(address: Address, scheme: str) -> Iterator[None]:
    try:
        yield
    except (zmq.ZMQError, OSError) as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Error(f"cannot listen on {address.url(scheme)}: {reason}") from None
