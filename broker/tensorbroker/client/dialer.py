"""Connecting, and why that failed. ZeroMQ tells of a refused key only on its monitor socket."""

import contextlib
import os
import socket
import sys
from pathlib import Path
from typing import Any

import zmq

from tensorbroker._errors import Unauthorized
from tensorbroker.client.options import Options
from tensorbroker.net.transport import Socket, open_socket
from tensorbroker.wire.header import Header

_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00"  # the start of ZMTP's; the peer's names its mechanism at byte 12
_SUSPICIOUS = 3  # failures in a row; one may be a broker that was killed in the middle of the handshake


def dial(context: zmq.Context[Any], options: Options, attempt: int, *, sndhwm: int) -> tuple[Socket, Socket]:
    """A DEALER that is connecting to the broker, and its monitor."""
    retries = {"reconnect_ivl": 50, "reconnect_ivl_max": 250}
    dealer = open_socket(
        context, zmq.DEALER, ipv6=options.address.is_ipv6, sndhwm=sndhwm, **retries, **options.security
    )
    monitor = dealer.get_monitor_socket(_EVENTS, f"inproc://dealer-monitor-{attempt}")
    dealer.connect(options.address.url())
    return dealer, monitor


def hello(options: Options, client: str, attempt: int, still_open: list[int]) -> Header:
    """The first message of every connection."""
    return {
        "op": "hello",
        "client": client,
        "attempt": attempt,
        "namespace": options.namespace,
        "name": options.name or _process_name(),
        "host": socket.gethostname() or "unknown",
        "pid": os.getpid(),
        "patience": options.timeout,
        "open": still_open,
        "shard": options.shard,
    }


def _process_name() -> str:
    script = Path(sys.argv[0]).name.encode(errors="replace").decode() if sys.argv else ""
    return f"{script[:100] or 'python'}-{os.getpid()}"


class HandshakeCheck:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._failures = 0
        self._shaken = False

    def restart(self) -> None:
        self._shaken = False

    def note(self, event: int) -> Unauthorized | None:
        """Takes one monitor event, and says if it shows that the broker will not have this client."""
        url, has_key = self._options.address.url(), self._options.key is not None
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return Unauthorized(f"the broker at {url} does not allow this client's key")
        self._shaken |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if self._shaken:
            self._failures = 0
            return None
        mechanism = self._mechanism()
        if mechanism == b"CURVE" and not has_key:
            return Unauthorized(f"the broker at {url} needs a key: pass key=, or set $TENSORBROKER_KEY")
        if mechanism == b"NULL" and has_key:
            return Unauthorized(
                f"the broker at {url} runs without keys, so it cannot prove that it is this key's broker; "
                "drop key=, or $TENSORBROKER_KEY"
            )
        self._failures = self._failures + 1 if mechanism == b"CURVE" else 0
        if self._failures >= _SUSPICIOUS:
            return Unauthorized(f"the broker at {url} is not the one that this client's key was made for")
        return None

    def _mechanism(self) -> bytes | None:
        with contextlib.suppress(OSError), socket.create_connection(self._options.address, timeout=0.5) as probe:
            probe.sendall(_GREETING)
            with probe.makefile("rb") as greeting:
                return greeting.read(32)[12:].rstrip(b"\0")
        return None
