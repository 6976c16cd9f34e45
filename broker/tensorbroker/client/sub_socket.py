"""The SUB socket, on which a client hears of new versions of weights. It is opened for the first listener."""

import math
import time
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import zmq

from tensorbroker._errors import Invalid
from tensorbroker.client.options import Options
from tensorbroker.net import transport
from tensorbroker.net.address import Address
from tensorbroker.protocol import Only, Topic
from tensorbroker.wire import Frame, Header, Limits, Reassembler, Value, header as headers

_LATE, _DRIFT = 0.25, 0.001  # These are seconds.


class Listener(Protocol):
    name: str
    only: Only

    def hear(self, topic: Topic, notice: Header, values: list[Value], on_time: bool) -> None: ...


class SubSocket:
    """The socket, and the topics of each listener, which it holds weakly. The I/O thread owns it."""

    def __init__(self, context: zmq.Context[Any], poller: zmq.Poller, options: Options) -> None:
        self.socket: transport.Socket | None = None
        self._context, self._poller, self._options = context, poller, options
        self._address: Address | None = None
        self._epoch, self._ipv6 = "", False
        self._listeners: weakref.WeakValueDictionary[tuple[str, Only], Listener] = weakref.WeakValueDictionary()
        self._topics: dict[tuple[str, Only], list[bytes]] = {}
        self._least_delay = math.inf

    def connect(self, address: Address, ipv6: bool, epoch: str) -> None:
        self._address, self._ipv6, self._epoch, self._least_delay = address, ipv6, epoch, math.inf

    def disconnect(self) -> None:
        if self.socket is not None:
            self._poller.unregister(self.socket)
            self.socket.close()
        self.socket = self._address = None
        self._topics.clear()

    def listen(self, listener: Listener, channels: Sequence[tuple[str, str]]) -> None:
        """Makes these a listener's topics, each given as a channel and a token. The broker learns of them in order."""
        if self._address is None or (self.socket is None and (not channels or transport.lacks_descriptors(2))):
            return  # Subscribers who hear nothing from PUB ask ROUTER.
        if self.socket is None:
            security = self._options.key.socket_options() if self._options.key else {}
            options = {"rcvhwm": 8, "sndhwm": 0, "reconnect_ivl_max": 5000, **security}
            self.socket = transport.open_socket(self._context, zmq.SUB, ipv6=self._ipv6, **options)
            self.socket.connect(self._address.url())
            self._poller.register(self.socket, zmq.POLLIN)
        namespace, name, only = self._options.namespace, listener.name, listener.only
        if channels:
            self._listeners[name, only] = listener
        elif self._listeners.get((name, only)) is listener:
            del self._listeners[name, only]
        else:  # The listener never had topics, or its successor has them now.
            return
        topics = [Topic(self._epoch, channel, namespace, name, token, only).encode() for channel, token in channels]
        self._replace(self.socket, (name, only), topics)

    def read(self, limits: Limits) -> None:
        while self.socket is not None and (message := transport.receive(self.socket)):
            topic, notice = Topic.decode(message[0].bytes), headers.unpack(message[1].bytes)
            if (listener := self._listeners.get((topic.name, topic.only))) is None:
                self._replace(self.socket, (topic.name, topic.only), [])
                continue
            reassembler = Reassembler(notice.get("values", ()), limits, _no_segments)
            reassembler.add(message[2:])
            listener.hear(topic, notice, reassembler.finish(bytearray), self._is_on_time(notice))

    def _replace(self, socket: transport.Socket, key: tuple[str, Only], topics: list[bytes]) -> None:
        before = self._topics.pop(key, [])
        for option, these, others in (zmq.SUBSCRIBE, topics, before), (zmq.UNSUBSCRIBE, before, topics):
            for topic in these:
                if topic not in others:
                    socket.set(option, topic)
        if topics:
            self._topics[key] = topics

    def _is_on_time(self, notice: Header) -> bool:
        """A notice that has waited in a buffer may have newer ones behind it, or have crowded them out."""
        delay: float = time.monotonic() - notice["sent"]  # This includes the gap between the two clocks, which drifts.
        self._least_delay = min(delay, self._least_delay + _DRIFT)
        return delay - self._least_delay < _LATE


def _no_segments(name: str, size: int) -> Frame:
    raise Invalid("PUB carries no segments")
