"""What the PUB socket sends, as a bare subscriber sees it."""

import numpy as np
import pytest
import zmq

from tensorbroker.protocol.topics import DATA, NOTICE, Topic
from tensorbroker.wire import header
from tests.peer import Peer
from tests.support import PATIENCE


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
