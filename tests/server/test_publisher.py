"""What the PUB socket sends, as a bare subscriber sees it."""

import numpy as np
import pytest
import zmq

from tensorbroker._limits import Limits
from tensorbroker.protocol.topics import DATA, NOTICE, Topic
from tensorbroker.protocol.weights_version import WeightsVersion
from tensorbroker.server.publisher import Publisher
from tensorbroker.wire import header
from tensorbroker.wire.value import Value
from tests.helpers import PATIENCE
from tests.peer import Peer


@pytest.fixture
def listen(brisk_broker, namespace):
    """Subscribes to some channels of the weights "w". Returns the next message's channel, header and frames."""
    with Peer(brisk_broker.address, namespace) as peer, zmq.Context() as context, context.socket(zmq.SUB) as socket:
        welcome = peer.greet()
        socket.linger, socket.rcvtimeo = 0, 1000 * PATIENCE
        socket.connect(f"tcp://127.0.0.1:{welcome['pub']}")

        def listen(*channels):
            for channel in channels:
                socket.subscribe(Topic(welcome["epoch"], channel, namespace, "w").encode())
            topic, head, *frames = socket.recv_multipart()
            return Topic.decode(topic).channel, header.unpack(head), frames

        yield listen


def test_the_notice_of_the_newest_version_repeats_as_a_beacon(connect, brisk_broker, listen):
    connect(brisk_broker.address).weights("w").publish(np.ones(100), version=4)
    for channel, notice, frames in listen(NOTICE), listen(), listen():
        assert (channel, notice["stamp"][1], frames) == (NOTICE, 4, [])


def test_a_pushed_megabyte_is_one_frame_and_comes_before_its_notice(connect, brisk_broker, listen):
    source = np.arange(1 << 17)
    listen(DATA, NOTICE)  # the first beacon proves that both subscriptions are in force
    connect(brisk_broker.address, shm=False).weights("w").publish(source)
    channel, _, frames = next(message for message in iter(listen, None) if message[1]["stamp"])
    assert (channel, frames) == (DATA, [source.tobytes()])


def test_a_relays_part_of_a_version_is_pushed_only_to_those_who_follow_no_more():
    limits, sent = Limits(), {}
    values = [Value(header.dumps([tree, []]), 0, []) for tree in ({"a": 1, "b": None}, None)]
    with zmq.Context() as context, context.socket(zmq.XPUB) as pub, context.socket(zmq.SUB) as sub:
        pub.bind("inproc://pub")
        sub.connect("inproc://pub")
        publisher = Publisher(pub, lambda _: None, "epoch", 30)
        for only in (), ("a",), ("a", "b"):
            sub.subscribe(Topic("epoch", DATA, "n", "w", only=only).encode())
        publisher.announce(("n", "w"), WeightsVersion(limits, [1, 1], values, keys=("a",)), 0)
        while len(sent) < 3 and sub.poll(1000 * PATIENCE):
            topic, head, *_ = sub.recv_multipart()
            sent[Topic.decode(topic).only] = "values" in header.unpack(head)
    assert sent == {(): False, ("a",): True, ("a", "b"): False}
