"""The broker's ROUTER and PUB sockets, and which clients' connections have closed."""

import contextlib
import os
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from tensorbroker._errors import Error
from tensorbroker.config.options import Config
from tensorbroker.net import transport
from tensorbroker.net.address import Address
from tensorbroker.net.transport import VIA
from tensorbroker.protocol import Route
from tensorbroker.wire import CHUNK, Frame, header

_PINNED = 4  # A stalled subscriber pins at most so many versions.
_PROBES = 0.0, 0.002, 0.02, 0.2, 1.0  # ROUTER learns of a closed socket a little after its monitor does.
_PROBE = header.pack({"op": "pong"})
_LONGEST_VIA = 16


class Sockets:
    """The two sockets, and the routes to probe because the monitor saw their descriptors close."""

    def __init__(self, context: zmq.Context[Any], config: Config, security: dict[str, Any]) -> None:
        options = {"backlog": 4096, "maxmsgsize": 2 * max(config.limits.header_bytes, CHUNK), "rcvhwm": 64, **security}
        # MANDATORY reports a peer that is gone or full. The mark is far above what a client's window allows.
        self.router = transport.open_socket(
            context, zmq.ROUTER, ipv6=config.bind.is_ipv6, router_mandatory=1, sndhwm=1 << 16, linger=200, **options
        )
        self.pub = transport.open_socket(context, zmq.XPUB, ipv6=config.pub.is_ipv6, sndhwm=_PINNED, **options)
        self.router_address, self.pub_address = _bind(self.router, config.bind), _bind(self.pub, config.pub)
        self.monitor = self.router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._routes: dict[int, Route] = {}  # The monitor names a closed socket only by its descriptor.
        self._probes: list[tuple[float, Route]] = []

    @property
    def next_probe(self) -> float:
        return self._probes[0][0] if self._probes else float("inf")

    def receive(self) -> tuple[Route, zmq.Frame, list[zmq.Frame]] | None:
        """The next message's route, header and frames."""
        if (message := transport.receive(self.router)) is None:
            return None
        if len(message[1]) <= _LONGEST_VIA and len(message) > 2 and (via := message[1].bytes).startswith(VIA):
            return (message[0].bytes, via), message[2], message[3:]
        return message[0].bytes, message[1], message[2:]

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
        while message := transport.receive(self.monitor):
            descriptor = parse_monitor_message([frame.bytes for frame in message])["value"]
            if route := self._routes.get(descriptor):
                self._probes += ((now + delay, route) for delay in _PROBES)
        self._probes.sort(key=lambda probe: probe[0])

    def closed(self, connected: Collection[Route], now: float) -> Iterator[Route]:
        """The routes whose connection has closed. Descriptors are reused, so only a failed send proves that."""
        while self.next_probe <= now:
            route = self._probes.pop(0)[1]
            if isinstance(route, bytes):
                if route in connected and not self.send(route, [_PROBE]):
                    yield route
            elif not self.send(route[0], [_PROBE]):
                yield from [other for other in connected if type(other) is tuple and other[0] == route[0]]

    def drop_subscribers(self) -> None:
        """Drops all of them, since ZeroMQ cannot close one. Those whose key is still allowed connect again."""
        self.pub.unbind(self.pub.getsockopt_string(zmq.LAST_ENDPOINT))
        for _ in range(1000):  # ZeroMQ's own thread frees the port a moment later.
            with contextlib.suppress(Error):
                _bind(self.pub, self.pub_address)
                return
            time.sleep(0.001)
        _bind(self.pub, self.pub_address)

    def close(self) -> None:
        self.router.disable_monitor()


def _bind(endpoint: transport.Socket, address: Address) -> Address:
    with binding(address, "tcp"):
        host = address.host if address.is_ipv6 else socket.gethostbyname(address.host)
        endpoint.bind(address._replace(host=host).url())
    return Address.parse(endpoint.getsockopt_string(zmq.LAST_ENDPOINT))


@contextlib.contextmanager
def binding(address: Address, scheme: str) -> Iterator[None]:
    try:
        yield
    except (zmq.ZMQError, OSError) as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Error(f"cannot listen on {address.url(scheme)}: {reason}") from None
