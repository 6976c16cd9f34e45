"""A DEALER socket to one broker, and why connecting failed. ZeroMQ tells of a refused key only on a monitor socket."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from tensorbroker._errors import Unauthorized
from tensorbroker.net import transport
from tensorbroker.net.address import Address
from tensorbroker.net.keys import ClientKey
from tensorbroker.net.resolver import Resolver

_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00"  # The start of ZMTP's greeting. The peer's names its mechanism.
_CALLER_WAITS = 3  # Milliseconds for which `transport.wait_for_message` keeps the socket from other threads.
_SUSPICIOUS = 3  # Failed handshakes in a row. A single one may be a broker that was killed in the middle of it.


class Dialer:
    """The current socket and its monitor, both registered with `poller`. The thread that polls them owns this."""

    def __init__(
        self, context: zmq.Context[Any], poller: zmq.Poller, address: Address, key: ClientKey | None, *, sndhwm: int
    ) -> None:
        self.attempt = 0  # This counts the sockets.
        self._context, self._poller, self.address, self._key, self._sndhwm = context, poller, address, key, sndhwm
        self._failures, self._resolver = 0, Resolver(address)
        self.socket: transport.Socket
        self.monitor: transport.Socket
        self._forsaken: transport.Socket | None = None
        self._connect()

    def reconnect(self) -> None:
        """Always on a fresh socket: a DEALER would deliver its old messages to whatever broker comes next."""
        self.close()
        for _ in range(1000):  # ZeroMQ frees the old descriptors a moment later, and this process may have no others.
            if not transport.lacks_descriptors(3):
                break
            time.sleep(0.001)
        self._connect()

    def is_misdirected(self, now: float) -> bool:
        """Looks up the host of a socket that has yet to connect. True if it takes a new socket to reach it."""
        if not self._shaken:
            self._resolver.refresh(now)
        return not self._shaken and self._resolver.ipv6 != self.ipv6

    def obstacle(self) -> str | None:
        """What on this side keeps the socket from connecting, if anything does. Any thread may ask."""
        if self._shaken:
            return None
        return (
            "this process has run out of file descriptors" if transport.lacks_descriptors(1) else self._resolver.problem
        )

    def watch(self, on: bool) -> None:
        """Has the poller look at the socket, or leave it to another thread."""
        self._poller.register(self.socket, zmq.POLLIN if on else 0)

    def forsake(self) -> Callable[[], None]:
        """Leaves the socket open when it is replaced, since another thread is using it. The result closes it."""
        self._forsaken = self.socket
        return functools.partial(_close, self.socket, self.monitor)

    def close(self) -> None:
        for source in self.socket, self.monitor:
            self._poller.unregister(source)
        if self.socket is not self._forsaken:
            _close(self.socket, self.monitor)

    def events(self) -> Iterator[tuple[bool, Unauthorized | None]]:
        """Reads the monitor. Each event says whether the socket is connected, and why if the broker refuses it."""
        while message := transport.receive(self.monitor):
            event = parse_monitor_message([frame.bytes for frame in message])["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._shaken, self._failures = True, 0
                yield True, None
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                yield False, Unauthorized(f"the broker at {self.address.url()} does not allow this client's key")
            else:
                yield False, None if self._shaken else self._explain_failure()

    def _connect(self) -> None:
        self.attempt += 1
        self._shaken = False  # The handshake of the current socket has succeeded.
        options = {"sndhwm": self._sndhwm, "reconnect_ivl": 50, "reconnect_ivl_max": 250, "rcvtimeo": _CALLER_WAITS}
        security = self._key.socket_options() if self._key else {}
        self.ipv6 = self._resolver.ipv6
        self.socket = transport.open_socket(self._context, zmq.DEALER, ipv6=self.ipv6, **options | security)
        self.monitor = transport.open_monitor(self.socket, _EVENTS, f"dealer-monitor-{self.attempt}")
        self.socket.connect(self.address.url())
        for source in self.socket, self.monitor:
            self._poller.register(source, zmq.POLLIN)

    def _explain_failure(self) -> Unauthorized | None:
        url, mechanism = self.address.url(), self._mechanism()
        if mechanism == b"CURVE" and self._key is None:
            return Unauthorized(f"the broker at {url} needs a key: pass key=, or set $TENSORBROKER_KEY")
        if mechanism == b"NULL" and self._key is not None:
            return Unauthorized(
                f"the broker at {url} runs without keys, so it cannot prove that it is this key's broker; "
                "drop key=, or $TENSORBROKER_KEY"
            )
        self._failures = self._failures + 1 if mechanism == b"CURVE" else 0
        if self._failures >= _SUSPICIOUS:
            return Unauthorized(f"the broker at {url} is not the one that this client's key was made for")
        return None

    def _mechanism(self) -> bytes | None:
        """The security mechanism that the listener at the address names in its greeting."""
        with contextlib.suppress(OSError), socket.create_connection(self.address, timeout=0.5) as probe:
            probe.sendall(_GREETING)
            with probe.makefile("rb") as greeting:
                return greeting.read(32)[12:].rstrip(b"\0")
        return None


def _close(dealer: transport.Socket, monitor: transport.Socket) -> None:
    dealer.disable_monitor()
    dealer.close()
    monitor.close()
