"""A writer whose frames are wrong gets an error, and no learner ever meets them."""

import lz4.block
import numpy as np
import pytest

from tensorbroker._limits import Limits
from tensorbroker.wire.inference import infer
from tests.peer import Peer

SIZE = 256
SCHEMA = infer({"obs": np.zeros(SIZE, np.uint8)}, Limits(), axes=0).data


def squeezed(size):
    return lz4.block.compress(b"\1" * size, store_size=False)


def message(frame, *, uses=1, length=None, **changes):
    """The header's fields and the data of an insert of one item, which carries one frame with the number 1."""
    blocks = frame + bytes(-len(frame) % 32)
    numbers = uses, 1, len(frame) if length is None else length
    data = b"".join(np.int64(number).tobytes().ljust(64, b"\0") for number in numbers) + blocks
    fields = {"name": "t", "count": 1, "schema": SCHEMA, "sections": [8, 8, len(blocks)]}
    return data, {**fields, "values": [[b"", len(data), None]], **changes}


@pytest.fixture
def replay(client):
    replay = client.replay("t", capacity=1, frames={"obs": 1})
    replay.insert({"obs": np.full((1, SIZE), 7, np.uint8)})
    replay.flush()
    return replay


@pytest.fixture
def peer(shared_broker, namespace):
    with Peer(shared_broker.address, namespace) as peer:
        peer.greet()
        yield peer


def insert(peer, data, fields):
    return peer.ask("replay.insert", data, **fields)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        pytest.param(message(b"\xff" * 40), "corrupt", id="garbage"),
        pytest.param(message(squeezed(SIZE)[:-2]), "corrupt", id="cut short"),
        pytest.param(message(squeezed(SIZE + 1)), "256 bytes", id="expands a byte too far"),
        pytest.param(message(squeezed(100 * SIZE)), "256 bytes", id="expands far too far"),
        pytest.param(message(squeezed(SIZE - 1)), "256 bytes", id="expands too little"),
        pytest.param(message(bytes(SIZE + 1)), "lengths", id="longer than raw"),
        pytest.param(message(squeezed(SIZE), length=0), "lengths", id="empty"),
        pytest.param(message(squeezed(SIZE), length=-1), "lengths", id="negative length"),
        pytest.param(message(squeezed(SIZE), length=SIZE), "blocks", id="longer than its blocks"),
        pytest.param(message(squeezed(SIZE), sections=None), "sections", id="no sections"),
        pytest.param(message(squeezed(SIZE), sections=[8, 16, 32]), "sections", id="uneven sections"),
        pytest.param(message(squeezed(SIZE), sections=[8, 8, 1 << 40]), "message holds", id="huge section"),
    ],
)
def test_a_bad_frame_is_refused_and_costs_only_its_sender(replay, peer, bad, words):
    reply = insert(peer, *bad)
    assert reply["error"] == "Invalid"
    assert words in reply["message"]
    assert (replay.sample(4).data["obs"] == 7).all()
    assert "error" not in insert(peer, *message(squeezed(SIZE)))
    assert (replay.sample(4).data["obs"] == 1).all()


@pytest.mark.parametrize("uses", [0, 2, -1, 2**63 - 1])
def test_an_index_past_the_batchs_frames_is_asked_for_once_and_then_refused(replay, peer, uses):
    data, fields = message(squeezed(SIZE), uses=uses)
    again = insert(peer, data, fields)
    assert again["op"] == "again"
    replay.insert({"obs": np.full((1, SIZE), 8, np.uint8)})
    replay.flush()  # nobody waits for the sender's answer
    peer.send({"op": "replay.insert", "id": again["id"], **fields}, data)
    assert "does not carry" in peer.receive()["message"]
    assert (replay.sample(4).data["obs"] == 8).all()


def test_a_frame_with_any_one_byte_changed_is_refused_or_can_be_sampled(replay, peer):
    frame, outcomes = lz4.block.compress(bytes(range(16)) * 16, store_size=False), set()
    for at in range(len(frame)):
        for byte in 0, 0xF0, 0xFF:
            changed = frame[:at] + bytes([byte]) + frame[at + 1 :]
            outcomes.add(insert(peer, *message(changed, floor=2)).get("error"))
            assert replay.sample(1).data["obs"].shape == (1, SIZE)
    assert outcomes == {None, "Invalid"}
