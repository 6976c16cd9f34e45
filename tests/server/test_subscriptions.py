"""What ZeroMQ's manual mode does with the messages of a subscriber that is not a plain SUB socket."""

import pytest
import zmq

from tensorbroker.protocol.rights import Key
from tensorbroker.protocol.topics import DATA, Topic
from tensorbroker.server.subscriptions import Gate, Subscriptions
from tests.helpers import PATIENCE

SECRET = Topic("epoch", DATA, "secret", "w")


@pytest.fixture
def sockets():
    """An XPUB socket, and two XSUB sockets. Over inproc, a message has arrived by the time that it is sent."""
    context = zmq.Context()
    pub, first, second = (context.socket(kind) for kind in (zmq.XPUB, zmq.XSUB, zmq.XSUB))
    pub.bind("inproc://pub")
    for socket in first, second:
        socket.connect("inproc://pub")
    yield pub, first, second
    context.destroy(linger=0)


def send(pub, socket, *frames):
    socket.send_multipart(frames)
    assert pub.poll(1000 * PATIENCE)


def test_no_grant_reaches_the_wrong_subscriber_after_a_stray_message(sockets):
    (pub, member, outsider), dropped = sockets, []
    pub.xpub_manual = 1
    subscriptions = Subscriptions(pub, Gate(lambda _: Key("k", ("secret",)), lambda: dropped.append(True)))
    send(pub, outsider, b"stray")
    send(pub, member, b"\x01" + SECRET.encode())
    send(pub, outsider, b"\x01")
    assert (list(subscriptions.changes()), dropped) == ([], [True])
    send(pub, member, b"\x01" + SECRET.encode())
    assert list(subscriptions.changes()) == [(SECRET, True)]
    pub.send(SECRET.encode())
    assert (bool(member.poll(1000 * PATIENCE)), bool(outsider.poll(0))) == (True, False)


def test_a_message_whose_last_part_is_withheld_does_no_harm(sockets):
    pub, first, second = sockets
    send(pub, first, b"\x01" + SECRET.encode())
    send(pub, second, b"stray", b"\x01" + SECRET.encode())
    assert list(Subscriptions(pub, None).changes()) == [(SECRET, True)]
