"""Clients that test the broker's bounds: a huge value, and peers that never read, are stopped or go silent."""

import os
import signal

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, numbered, posix_only, start_script, stats_of, until, until_waiting
from tests.peer import NONE, Peer, layout
from tests.proxy import Proxy

MB = 1 << 20


def resident(client):
    return client.stats()["broker"]["rss_bytes"]


@pytest.mark.system
@pytest.mark.timeout(600)
@pytest.mark.skipif(psutil.virtual_memory().available < 11e9, reason="needs 11 GB of memory")
def test_a_value_of_three_gigabytes_arrives(connect, shm):
    with tb.serve(max_memory="4GB") as broker:
        queue, count = connect(broker.address, shm=shm).queue("q", capacity=1), 3 * 10**9 // 4
        queue.put(np.arange(count, dtype=np.uint32))
        value = queue.pop()
    assert value.shape == (count,)
    for start in range(0, count, MB):
        assert (value[start : start + MB] == np.arange(start, min(start + MB, count), dtype=np.uint32)).all()


def test_a_peer_that_floods_a_full_queue_and_never_reads_takes_only_the_waiting_room(connect, broker, namespace):
    client = connect(broker.address)
    queue = client.queue("q", capacity=1)
    queue.put(0)
    before = resident(client)
    with Peer(broker.address, namespace, rcvhwm=1, sndhwm=4) as deaf:
        deaf.greet()
        for _ in range(400):
            deaf.post("queue.put", bytes(MB), name="q", values=[[layout("|u1", MB), MB, None]])
        deaf.post("weights.publish", name="done", values=[NONE, NONE])
        assert client.weights("done").subscribe().latest(timeout=PATIENCE).version == 1
        assert client.stats()["broker"]["waiting_bytes"] <= 64 * MB
        assert resident(client) - before < 200 * MB
        assert queue.pop() == 0


@posix_only
def test_a_stopped_client_holds_up_nobody_pins_little_and_catches_up(connect, broker, namespace):
    client = connect(broker.address, shm=False)
    replay, weights = client.replay("t", capacity=1), client.weights("w")
    weights.publish(np.zeros(4 * MB, np.uint8))
    script = """
        import sys, tensorbroker as tb
        client = tb.connect(sys.argv[1], namespace=sys.argv[2], shm=False)
        subscription = client.weights("w").subscribe(push=True)
        subscription.latest()
        sample = next(client.replay("t").batches(4, prefetch=100))
        print(sample.data["n"][0], subscription.latest(min_version=101).data[0])
    """
    assert len(replay) == 0
    with start_script(script, broker.address, namespace) as process:
        until_waiting(replay, 100)
        os.kill(process.pid, signal.SIGSTOP)
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        before = resident(client)
        replay.insert(numbered(7, 8, width=MB // 4))
        for version in range(2, 102):
            weights.publish(np.full(4 * MB, version, np.uint8))
        assert replay.sample(1).data["n"].tolist() == [7]
        assert resident(client) - before < 250 * MB  # of 800 MB that it asked for
        os.kill(process.pid, signal.SIGCONT)
        assert process.stdout.readline().split() == ["7", "101"]


def test_a_connection_that_goes_silent_is_noticed_at_both_ends_and_its_lease_returns(connect, brisk_broker):
    client = connect(brisk_broker.address)
    queue = client.queue("q", capacity=1)
    queue.put("item")
    with Proxy(brisk_broker.address) as proxy:
        silent = connect(proxy.address, name="silent")
        batches = silent.queue("q").batches(1, collate="list")
        assert next(batches) == ["item"]
        connections = proxy.connections
        proxy.stall()
        assert queue.pop(timeout=PATIENCE) == "item"
        assert stats_of(queue)["redeliveries"] >= 1
        assert "silent" not in [peer["name"] for peer in client.stats()["clients"]]
        until(lambda: proxy.connections > connections)
        proxy.resume()
        assert silent.store().add("k", 1) == 1
