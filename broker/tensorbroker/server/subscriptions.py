"""Which topics of an XPUB socket have subscribers, and who may be one.

Without keys ZeroMQ applies each subscription itself, and reports a topic's first and last. With keys it is in manual
mode: it reports every one, and sends a subscriber nothing until the subscription is granted here.

A grant goes to the connection of the last message read. ZeroMQ keeps those connections in a queue that has no entry
for a message that is not a subscription, so after such a stray one a grant could reach the wrong subscriber. None is
made until the socket has been read to its end.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import zmq

from tensorbroker._errors import Invalid
from tensorbroker.net import transport
from tensorbroker.protocol import Topic
from tensorbroker.protocol.rights import Key

_SUBSCRIBE, _CANCEL = b"\x01", b"\x00"
_AT_ONCE = 1024  # One turn of the loop reads at most so many messages.


class Gate(NamedTuple):
    """What the socket of a server with keys needs of its loop."""

    key_of: Callable[[zmq.Frame], Key | None]  # This gives the allowed key of a message's connection, if it has one.
    drop_subscribers: Callable[[], None]


class Subscriptions:
    """How many connections have asked for each topic, granted or not. The loop's thread owns it."""

    def __init__(self, socket: transport.Socket, gate: Gate | None) -> None:
        self._socket, self._gate = socket, gate
        self._counts: Counter[Topic] = Counter()  # A closed connection cancels them all, with no key to tell by.
        self._out_of_step = self._skipped = False  # The second says that this has cost someone a grant.

    def changes(self) -> Iterator[tuple[Topic, bool]]:
        """Each topic that has gained a subscriber, with True, or has lost its last, with False."""
        for _ in range(_AT_ONCE):
            if (frame := transport.receive_frame(self._socket)) is None:
                self._end_of_messages()
                return
            event, prefix = frame.bytes[:1], frame.bytes[1:]
            if event not in (_SUBSCRIBE, _CANCEL):
                self._out_of_step = True
                continue
            topic, subscribes = _topic(prefix), event == _SUBSCRIBE
            granted = self._gate is None or self._judge(self._gate.key_of(frame), topic, prefix, subscribes)
            if topic is None:
                continue
            self._counts[topic] += 1 if subscribes else -1
            if self._counts[topic] <= 0:
                del self._counts[topic]
                yield topic, False
            elif subscribes and granted:
                yield topic, True

    def _judge(self, key: Key | None, topic: Topic | None, prefix: bytes, subscribes: bool) -> bool:
        """Anything but a whole topic is a prefix that may match those of every namespace."""
        if key is None or not (key.may_see(topic.namespace) if topic else key.sees_all):
            return False
        if self._out_of_step:
            self._skipped = True
            return False
        self._socket.set(zmq.SUBSCRIBE if subscribes else zmq.UNSUBSCRIBE, prefix)
        return True

    def _end_of_messages(self) -> None:
        if self._skipped and self._gate:
            self._gate.drop_subscribers()  # They connect again, and repeat their subscriptions.
        self._out_of_step = self._skipped = False


def _topic(prefix: bytes) -> Topic | None:
    try:
        return Topic.decode(prefix)
    except Invalid:
        return None
