"""The one socket over which all of a relay's clients reach the broker, or the next relay."""

import math
from collections.abc import Callable, Sequence

import zmq

from tensorbroker._errors import Unauthorized, log
from tensorbroker.net import transport
from tensorbroker.net.dialer import Dialer
from tensorbroker.protocol import bundle
from tensorbroker.wire import Frame

LINGER = 0.01  # Seconds.
_RETRY = 0.25  # Seconds from a failed handshake to the next.


class Uplink:
    """Whether the broker answers, and when to dial it again. The relay's loop owns it."""

    def __init__(self, dialer: Dialer, lost: Callable[[], None]) -> None:
        """`lost` is called when messages may have been lost, so that every session must begin anew."""
        self.dialer, self._lost = dialer, lost
        self.online = False
        self.refusal: Unauthorized | None = None
        self.lease = 30.0  # The broker's welcome gives the real one.
        self.bundles = False  # The broker, and every relay on the way, can read them.
        self.due = math.inf  # The messages that linger must go by then.
        self._lingering: list[bundle.Message] = []
        self._asked = self._retry = math.inf  # An answer has been due since `_asked`.

    def send(self, frames: Sequence[Frame], now: float, *, wants_answer: bool = False) -> bool:
        if wants_answer:
            self._asked = min(self._asked, now)
        return self.flush() and self._send(frames)

    def send_soon(self, message: bundle.Message, now: float, *, wants_answer: bool) -> bool:
        """Sends a small message together with the others that come within `LINGER`."""
        if wants_answer:
            self._asked = min(self._asked, now)
        self._lingering.append(message)
        self.due = min(self.due, now + LINGER)
        return len(self._lingering) < bundle.MOST_MESSAGES or self.flush()

    def flush(self) -> bool:
        if not self._lingering:
            return True
        messages, self._lingering, self.due = self._lingering, [], math.inf
        if not (sent := self._send([bundle.pack(messages)])):
            self._lost()
        return sent

    def _send(self, frames: Sequence[Frame]) -> bool:
        try:
            transport.send(self.dialer.socket, frames)
        except zmq.Again:
            return False
        return True

    def receive(self) -> list[zmq.Frame] | None:
        if message := transport.receive(self.dialer.socket):
            self._asked = math.inf
        return message

    def read_monitor(self, now: float) -> None:
        for connected, refusal in self.dialer.events():
            if refusal and not self.refusal:
                self.refusal = Unauthorized(f"this relay is refused upstream (its key is --upstream-key): {refusal}")
                log.error("%s", self.refusal)
            if connected:
                self.online, self.refusal = True, None
                log.info("connected to %s", self.dialer.address.url())
            elif self.online:
                self.reconnect()
            else:
                self._retry = min(self._retry, now + _RETRY)

    def tick(self, now: float) -> None:
        if now >= self._retry or now - self._asked > self.lease or self.dialer.is_misdirected(now):
            self.reconnect()

    def reconnect(self) -> None:
        if self.online:
            log.warning("lost the connection to %s", self.dialer.address.url())
        self.online, self._asked, self._retry = False, math.inf, math.inf
        self._lingering, self.due = [], math.inf
        self._lost()
        self.dialer.reconnect()
