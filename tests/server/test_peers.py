"""What the broker remembers of a client, and how it treats one that is slow, silent or gone."""

import contextlib

import numpy as np
import psutil
import pytest

from tests.helpers import contents, numbered, stats_of, until, until_waiting
from tests.peer import NONE, Peer, layout

PUBLISH = {"op": "weights.publish", "id": 1, "name": "w", "values": [NONE, NONE]}


@pytest.fixture
def peer(shared_broker, client, namespace):
    with Peer(shared_broker.address, namespace) as peer:
        peer.welcome = peer.greet()
        yield peer


def test_the_first_exchange_settles_the_epoch_the_limits_and_the_pub_port(peer, client):
    assert peer.welcome["epoch"] and peer.welcome["pub"] > 0
    assert peer.welcome["limits"] == client.stats()["broker"]["limits"]


def test_a_write_that_is_repeated_on_a_new_connection_gets_the_first_reply(peer, shared_broker, namespace, client):
    peer.send(PUBLISH)
    first = peer.receive()
    with Peer(shared_broker.address, namespace) as again:
        assert again.greet(client=peer.hello["client"], attempt=2, open=[1])["session"] == peer.welcome["session"]
        again.send(PUBLISH)
        assert again.receive() == first
        assert peer.ask("namespace.reset")["op"] == "rejoin", "the old connection must be dead"
    assert stats_of(client.weights("w"))["publishes"] == 1


def test_a_late_hello_does_not_displace_a_newer_connection(peer, shared_broker, namespace):
    with Peer(shared_broker.address, namespace) as late:
        assert "overtaken" in late.greet(client=peer.hello["client"], attempt=0)["message"]
    assert "stats" in peer.ask("broker.stats")


def test_one_client_can_park_only_so_many_requests(peer, client):
    for _ in range(peer.welcome["limits"]["parked_requests"]):
        peer.post("replay.len", name="absent")
    reply = peer.ask("replay.len", name="absent")
    assert (reply["error"], "parked_requests" in reply["message"]) == ("LimitExceeded", True)
    assert client.weights("w").publish(0) == 1


def test_a_peer_that_never_reads_pins_a_bounded_amount_and_delays_nobody(shared_broker, client, namespace):
    replay = client.replay("t", capacity=1)
    replay.insert(numbered(0, 1, width=1 << 18))
    replay.flush()
    with Peer(shared_broker.address, namespace, rcvhwm=1) as deaf:
        deaf.greet()
        for _ in range(500):
            deaf.post("replay.sample", name="t", count=1, beta=0)
        deaf.send({**PUBLISH, "id": 0})
        until(lambda: stats_of(client.weights("w")))
        assert stats_of(replay)["samples"] <= 65
        assert contents(replay) == [0]


def test_an_upload_that_stops_halfway_delays_nobody_and_is_freed_with_its_sender(shared_broker, client, namespace):
    size, weights = 20 << 20, client.weights("w")
    with Peer(shared_broker.address, namespace) as slow:
        slow.greet()
        pull = slow.ask("weights.publish", name="w", values=[[layout("|u1", size), size, None], NONE], deferred=True)
        slow.send({"op": "chunk", "id": pull["id"]}, bytes(1 << 20))
        assert slow.receive()["op"] == "pull"
        assert weights.publish("small") == 1
        reserved = client.stats()["broker"]["bytes"]
    until(lambda: client.stats()["broker"]["bytes"] <= reserved - size)
    assert weights.subscribe().latest().data == "small"


def test_a_large_reply_comes_in_chunks(peer, client):
    source = np.random.default_rng(0).integers(0, 256, 10 << 20, np.uint8)
    client.weights("w").publish(source)
    messages = [peer.ask("weights.fetch", name="w", min_version=1, wait=True), peer.receive(), peer.receive()]
    assert max(sum(map(len, message["frames"])) for message in messages) <= 4 << 20
    assert b"".join(frame for message in messages for frame in message["frames"]) == source.tobytes()


def test_a_silent_peer_loses_its_place_after_a_lease(connect, brisk_broker, namespace):
    client = connect(brisk_broker.address)
    replay = client.replay("t", capacity=1)
    assert len(replay) == 0
    with Peer(brisk_broker.address, namespace) as silent:
        silent.greet(name="silent")
        silent.post("replay.sample", name="t", count=1, beta=0)
        until(lambda: "silent" not in [peer["name"] for peer in client.stats()["clients"]])
        until_waiting(replay, 0)
        assert silent.ask("broker.stats")["op"] == "rejoin"


def test_the_broker_has_no_thread_for_each_peer(broker, namespace):
    process = psutil.Process(broker.pid)
    threads = process.num_threads()
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Peer(broker.address, namespace)) for _ in range(20)]
        assert {peer.greet()["op"] for peer in peers} == {"welcome"}
        assert process.num_threads() <= threads + 1  # The history's thread may have started meanwhile.
