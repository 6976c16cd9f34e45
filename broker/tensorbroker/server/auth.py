"""Answers ZeroMQ's question, for each new connection to either socket, of whether its key is allowed.

It runs on a thread of its own, since it reads the allow list from disk: a key that is added works at once, and one
that is revoked is reported within a second.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils import z85

from tensorbroker.server.keyring import Keyring

log = logging.getLogger("tensorbroker")

_REFRESH = 0.5


class Authenticator:
    """The allowed keys. Its own thread owns the socket and replaces `allowed` whole, so any thread may read that."""

    def __init__(self, context: zmq.Context[Any], keyring: Keyring, revoked: Callable[[], None]) -> None:
        self._keyring, self._revoked = keyring, revoked
        # With no handler, CURVE admits anyone who knows the broker's public key, so the handler is bound first.
        self.socket_options = {
            "curve_server": 1,
            "curve_secretkey": keyring.broker().secret.encode(),
            "zap_domain": b"tensorbroker",
        }
        self.allowed = keyring.allowed()
        self._refreshed = self._warned = 0.0
        self._socket = context.socket(zmq.REP)
        self._socket.bind("inproc://zeromq.zap.01")
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tensorbroker-auth", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._thread.join()

    def _run(self) -> None:
        with self._socket:
            while not self._stopping:
                if self._socket.poll(100):
                    self._socket.send_multipart(self._judge(self._socket.recv_multipart()))
                if time.monotonic() - self._refreshed > _REFRESH:
                    self._refresh()

    def _judge(self, request: list[bytes]) -> list[bytes]:
        version, sequence, _, address, _, mechanism, *credentials = request
        key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        if key.decode() not in self.allowed:
            self._refresh()
        if key.decode() in self.allowed:
            return [version, sequence, b"200", b"OK", key, b""]
        if time.monotonic() - self._warned > 10:
            self._warned = time.monotonic()
            log.warning("refused a client at %s, whose key is not allowed", address.decode(errors="replace"))
        return [version, sequence, b"400", b"not allowed", b"", b""]

    def _refresh(self) -> None:
        before, self.allowed, self._refreshed = self.allowed, self._keyring.allowed(), time.monotonic()
        if before - self.allowed:
            self._revoked()
