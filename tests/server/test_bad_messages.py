"""A bad message gets an error that names its cause, and costs nobody else anything."""

import random

import msgpack
import numpy as np
import pytest
import zmq

from tensorbroker.protocol.operations import OPERATIONS
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until_waiting
from tests.peer import NONE, TAG, Peer, layout


@pytest.fixture
def stranger(shared_broker, client, namespace):
    """Not yet introduced. Meanwhile a bystander waits for a sample, and must get it at the end."""
    replay = client.replay("bystander", capacity=2)
    waiting = in_thread(replay.sample, 1)
    until_waiting(replay)
    with Peer(shared_broker.address, namespace) as peer:
        yield peer
    replay.insert(numbered(0, 2))
    assert waiting.result(PATIENCE).data["n"] in (0, 1)
    assert contents(replay) == [0, 1]


@pytest.fixture
def peer(stranger):
    assert stranger.greet()["op"] == "welcome"
    return stranger


def assert_refused(reply, words, error="Invalid"):
    assert reply.get("error") == error
    assert words in reply["message"]


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (b"", "protocol tag"),
        (b"GET / HTTP/1.1", "protocol tag"),
        (b"TB\x63\x80", "version 99"),
        (TAG, "msgpack"),
        (TAG + b"\xc1", "msgpack"),
        (TAG + b"\x80trailing", "msgpack"),
        (TAG + b"\x93\x01\x02\x03", "must be a map"),
        ({}, "'op'"),
        ({"op": 7}, "'op'"),
        ({"op": "replay.len"}, "'id'"),
        ({"op": "replay.burn", "id": 1}, "'replay.burn'"),
        ({"op": "replay.len", "id": 1}, "'name'"),
        ({"op": "replay.len", "id": 1, "name": "t", "timeout": float("nan")}, "'timeout'"),
        ({"op": "replay.len", "id": 1, "name": "t", "settings": b"\x81\xa1x\x01"}, "no setting 'x'"),
        ({"op": "replay.sample", "id": 1, "name": "t", "count": "9", "beta": 0}, "'count'"),
        ({"op": "note", "confirm": [[]]}, "'confirm'"),
    ],
    ids=lambda thing: thing if isinstance(thing, str) else "",
)
def test_a_malformed_header_is_refused_and_the_connection_goes_on(peer, head, words):
    peer.send(head)
    assert_refused(peer.receive(), words)
    assert "stats" in peer.ask("broker.stats")


@pytest.mark.parametrize(
    ("values", "frames", "words"),
    [
        ([[layout("<f4", 4), 16, None], NONE], [], "16 bytes, but 0 frames"),
        ([[layout("<f4", 4), 16, None], NONE], [bytes(16), bytes(16)], "declare 16"),
        ([[layout("<f4", 4), 16, None], NONE], [bytes(15)], "hold 15"),
        ([[layout("<f4", 4), 16, None], NONE], [b"", bytes(16)], "empty frame"),
        ([[layout("<f4", 5), 16, None], NONE], [bytes(16)], "20 bytes, but its size is 16"),
        ([[layout("<f4", -2, -2), 16, None], NONE], [bytes(16)], "impossible shape"),
        ([[layout("|O", 2), 16, None], NONE], [bytes(16)], "unknown dtype '|O'"),
        ([[layout("<f4", 4), 16, None]], [bytes(16)], "takes 2 values"),
        ([[b"", 16, None], NONE], [bytes(16)], "no layout"),
        ([[layout("<f4", 4), 16, "not-lent"], NONE], [], "'not-lent'"),
        ([7, NONE], [], "[layout, size, segment]"),
        (None, [bytes(16)], "declare 0"),
    ],
    ids=lambda thing: thing if isinstance(thing, str) else "",
)
def test_frames_that_disagree_with_the_header_are_refused_and_store_nothing(peer, client, values, frames, words):
    assert_refused(peer.ask("weights.publish", *frames, name="w", values=values), words)
    assert client.weights("w").publish(0) == 1


def test_a_well_formed_publish_by_hand_is_read_and_unknown_fields_are_tolerated(peer, client):
    data = np.arange(4, dtype="<f4")
    values = [[layout("<f4", 4), 16, None], NONE]
    assert "error" not in peer.ask("weights.publish", data.tobytes(), name="w", values=values, novelty=[1])
    assert client.weights("w").subscribe().latest().data.tolist() == [0, 1, 2, 3]


def test_a_value_that_is_declared_too_large_is_refused_before_it_is_sent(peer):
    values = [[layout("|u1", 1 << 50), 1 << 50, None], NONE]
    assert_refused(peer.ask("weights.publish", name="w", values=values, deferred=True), "value_bytes", "LimitExceeded")


@pytest.mark.parametrize(
    ("count", "priority", "words"),
    [(2, 1.0, "2 items take"), (0, 1.0, "'count'"), (1, np.nan, "priorities"), (1, -1.0, "priorities")],
)
def test_the_broker_checks_an_insert_for_itself(peer, client, count, priority, words):
    replay = client.replay("t", capacity=1, alpha=1.0)
    replay.insert(np.full((1, 8), 5.0))
    replay.flush()
    data = np.array([0] * 8 + [priority]).tobytes()
    fields = {"name": "t", "schema": layout("<f8", 8), "prioritized": True, "values": [[b"", len(data), None]]}
    assert_refused(peer.ask("replay.insert", data, count=count, **fields), words)
    assert (replay.sample(1).data == 5).all()
    assert stats_of(replay)["inserts"] == 1


def test_a_chunk_too_many_fails_the_upload_and_frees_what_it_reserved(peer, client):
    size = 5 << 20
    values = [[layout("|u1", size), size, None], NONE]
    pull = peer.ask("weights.publish", name="w", values=values, deferred=True)
    assert pull["op"] == "pull"
    reserved = client.stats()["broker"]["bytes"]
    peer.send({"op": "chunk", "id": pull["id"]}, bytes(size + 1))
    assert_refused(peer.receive(), "declare")
    assert client.stats()["broker"]["bytes"] == reserved - size


def test_a_request_before_hello_is_told_to_rejoin(stranger):
    reply = stranger.ask("namespace.finish")
    assert (reply["op"], reply["error"]) == ("rejoin", "Unavailable")


@pytest.mark.parametrize("field", ["client", "attempt", "namespace", "name", "host", "pid", "patience", "open"])
def test_a_hello_that_lacks_a_field_is_refused(stranger, field):
    assert_refused(stranger.greet(**{field: None}), repr(field))
    assert stranger.greet()["op"] == "welcome"


def test_a_frame_above_the_sockets_limit_drops_only_its_sender(peer):
    with peer.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        peer.send({"op": "note"}, bytes(33 << 20))
        assert monitor.poll(1000 * PATIENCE)
        peer.socket.disable_monitor()


def test_no_mix_of_wrong_fields_makes_the_broker_itself_fail(connect, shared_broker, namespace):
    client, rng = connect(), random.Random(0)
    client.replay("t", capacity=4, alpha=0.5).insert(np.ones((2, 1)))
    client.weights("t").publish(np.ones(1))
    junk = [None, True, -1, 0, 1, 2**63 - 1, 2**64 - 1, 0.5, float("inf"), "", "t", b"", b"\x90", [], [1], [[]], {}]
    junk += [layout("<f8", 1), layout("<f8", 0), msgpack.packb([None, []]), msgpack.packb({"capacity": [1]}), [NONE]]
    sound = {"name": "t", "count": 1, "beta": 0, "schema": layout("<f8", 1), "min_version": 1, "request": 1, "size": 1}
    ops = [op for op in OPERATIONS if op.startswith(("replay.", "weights.", "broker.")) and "delete" not in op]
    with Peer(shared_broker.address, namespace) as peer:
        peer.greet()
        for _ in range(1500):
            op = rng.choice(ops)
            names = [*OPERATIONS[op].fields, "name", "settings", "values"]
            fields = {**sound, "values": [[b"", 8, None]], **{name: rng.choice(junk) for name in rng.sample(names, 2)}}
            frames = [bytes(8)] * (fields["values"] == [[b"", 8, None]])
            reply = peer.ask(op, *frames, **fields, timeout=0)
            assert reply.get("error") != "Error", (op, fields, reply)
            peer.send({"op": "note", "confirm": [reply["id"]]})
