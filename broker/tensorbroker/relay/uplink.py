"""The one connection over which all of a relay's clients reach the broker, or the next relay."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from tensorbroker._errors import Unauthorized
from tensorbroker.client import dialer
from tensorbroker.client.options import Options
from tensorbroker.net import transport
from tensorbroker.wire.value import Frame

log = logging.getLogger("tensorbroker")

_RETRY = 0.25  # seconds after a handshake has failed


class Uplink:
    def __init__(
        self, context: zmq.Context[Any], poller: zmq.Poller, options: Options, lost: Callable[[], None]
    ) -> None:
        """`lost` is called when messages may have been, and every session must begin anew."""
        self.online = False
        self.refusal: Unauthorized | None = None
        self.lease = 30.0  # until the broker says
        self._context, self._poller, self._options, self._lost = context, poller, options, lost
        self._handshakes = dialer.HandshakeCheck(options)
        self._attempt = 0
        self._asked = math.inf  # since when an answer has been due
        self._retry = math.inf
        self._connect()

    def send(self, frames: Sequence[Frame], now: float, *, wants_answer: bool = False) -> bool:
        if wants_answer:
            self._asked = min(self._asked, now)
        try:
            transport.send(self.socket, frames)
        except zmq.Again:
            return False
        return True

    def receive(self) -> list[zmq.Frame] | None:
        if message := transport.receive(self.socket):
            self._asked = math.inf
        return message

    def read_monitor(self, now: float) -> None:
        while message := transport.receive(self.monitor):
            event = parse_monitor_message([frame.bytes for frame in message])["event"]
            if (refusal := self._handshakes.note(event)) and not self.refusal:
                self.refusal = Unauthorized(f"this relay is refused upstream (its key is --upstream-key): {refusal}")
                log.error("%s", self.refusal)
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.online, self.refusal = True, None
                log.info("connected to %s", self._options.address.url())
            elif self.online:
                self.reconnect()
            else:
                self._retry = min(self._retry, now + _RETRY)

    def tick(self, now: float) -> None:
        if now >= self._retry or now - self._asked > self.lease:
            self.reconnect()

    def reconnect(self) -> None:
        """Always on a fresh socket: a DEALER would deliver its old messages to whatever broker comes next."""
        if self.online:
            log.warning("lost the connection to %s", self._options.address.url())
        self.online, self._asked, self._retry = False, math.inf, math.inf
        self._lost()
        self._handshakes.restart()
        self.close()
        self._connect()

    def close(self) -> None:
        self.socket.disable_monitor()
        for source in self.socket, self.monitor:
            self._poller.unregister(source)
            source.close()

    def _connect(self) -> None:
        self._attempt += 1
        self.socket, self.monitor = dialer.dial(self._context, self._options, self._attempt, sndhwm=1 << 16)
        for source in self.socket, self.monitor:
            self._poller.register(source, zmq.POLLIN)
