"""A write is applied once, however the link to the broker breaks."""

import contextlib
import itertools
import random

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until, until_waiting
from tests.proxy import REPLIES, REQUESTS, Proxy


@pytest.fixture
def remote(connect, proxy):
    """A client behind the proxy."""
    client = connect(proxy.address, shm=False, name="remote")
    client.stats()
    return client


def mend(proxy):
    proxy.cut()
    proxy.resume()


def test_an_insert_whose_acknowledgement_is_lost_is_applied_once(connect, proxy, shm):
    replay, observer = connect(proxy.address, shm=shm).replay("t", capacity=10), connect().replay("t")
    replay.insert(numbered(0, 1))
    replay.flush()
    proxy.stall(REPLIES)
    replay.insert(numbered(1, 2))
    until(lambda: len(observer) == 2)
    replay.insert(numbered(2, 3))
    mend(proxy)
    replay.flush()
    assert contents(observer) == [0, 1, 2]


def test_inserts_that_never_arrived_are_sent_again_in_order(remote, client, proxy):
    replay = remote.replay("t", capacity=100)
    replay.insert(numbered(0, 1))
    replay.flush()
    proxy.stall(REQUESTS)
    for n in range(1, 50):
        replay.insert(numbered(n, n + 1))
    until(lambda: proxy.held[REQUESTS])
    mend(proxy)
    replay.flush()
    assert contents(client.replay("t")) == list(range(50))


def test_a_publish_whose_reply_is_lost_makes_one_version(remote, client, proxy):
    proxy.stall(REPLIES)
    version = in_thread(remote.weights("w").publish, 1)
    until(lambda: stats_of(client.weights("w")).get("version"))
    mend(proxy)
    assert version.result(PATIENCE) == 1
    assert stats_of(client.weights("w"))["publishes"] == 1


def test_a_reset_whose_reply_is_lost_does_not_empty_the_next_run(remote, client, proxy):
    weights = client.weights("w")
    weights.publish("old")
    proxy.stall(REPLIES)
    reset = in_thread(remote.reset)
    until(lambda: not stats_of(weights))
    weights.publish("new")
    mend(proxy)
    reset.result(PATIENCE)
    assert stats_of(weights)["version"] == 1


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
def test_a_large_value_that_is_cut_in_the_middle_arrives_whole(remote, proxy, direction):
    weights, source = remote.weights("w"), np.arange(2_000_000)
    proxy.cut_after(9_000_000, direction)
    assert weights.publish(source) == 1
    assert np.array_equal(weights.subscribe(push=False).latest().data, source)
    assert proxy.connections > 1


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
def test_cuts_at_any_byte_lose_and_repeat_nothing(connect, client, proxy, shm, direction):
    remote, rng = connect(proxy.address, shm=shm), random.Random(0)
    replay, weights = remote.replay("t", capacity=40), remote.weights("w")
    for turn in range(10):
        proxy.cut_after(rng.randrange(1, 300), direction)
        for n in range(4 * turn, 4 * turn + 4):
            replay.insert(numbered(n, n + 1, width=70_000))
        assert weights.publish(turn) == turn + 1
        assert (sample := replay.sample(1).data)["obs"][0, -1] == sample["n"]
    replay.flush()
    assert stats_of(replay)["inserts"] == 40
    assert contents(client.replay("t")) == list(range(40))
    assert proxy.connections > 2


def test_waits_go_on_over_a_new_connection(remote, client, proxy):
    replay, weights = client.replay("t", capacity=10), client.weights("w")
    sample, latest = in_thread(remote.replay("t").sample, 1), in_thread(remote.weights("w").subscribe().latest)
    until_waiting(replay)
    until_waiting(weights)
    proxy.stall()
    proxy.cut()
    until_waiting(replay, 0)
    replay.insert(numbered(3, 4))
    weights.publish("missed")
    proxy.resume()
    assert (sample.result(PATIENCE).data["n"], latest.result(PATIENCE).data) == (3, "missed")


def test_a_link_that_stalls_past_the_lease_is_replaced_and_nothing_is_repeated(connect, brisk_broker):
    with Proxy(brisk_broker.address) as proxy, connect(proxy.address) as remote:
        replay, observer = remote.replay("t", capacity=10), connect(brisk_broker.address).replay("t")
        replay.insert(numbered(0, 1))
        replay.flush()
        proxy.stall(REPLIES)
        connections = proxy.connections
        replay.insert(numbered(1, 3))
        until(lambda: proxy.connections > connections)
        proxy.resume()
        replay.flush()
        assert contents(observer) == [0, 1, 2]


def test_a_write_that_a_silent_broker_may_have_applied_is_unavailable_not_timed_out(remote, client, proxy):
    proxy.stall(REPLIES)
    with pytest.raises(tb.Unavailable, match="may have been applied"):
        remote.weights("w").publish(1, timeout=0)
    with pytest.raises(tb.Timeout):
        remote.weights("w").subscribe().latest(timeout=0)
    mend(proxy)
    assert remote.weights("w").publish(2, version=5) == 5


def test_a_stalled_link_bounds_what_the_writer_buffers_and_loses_none_of_it(remote, proxy):
    replay, batch = remote.replay("t", capacity=1), np.ones((1, 1 << 20), np.uint8)
    replay.insert(batch)
    replay.flush()
    proxy.stall()
    with pytest.raises(tb.Timeout):
        for accepted in range(1, 64):  # noqa: B007
            replay.insert(batch, timeout=0)
    proxy.resume()
    replay.flush()
    assert stats_of(replay)["inserts"] == accepted


def test_inserts_behind_a_lost_broker_raise_unavailable_and_the_handle_recovers(connect, proxy):
    replay = connect(proxy.address, timeout=0.2).replay("t", capacity=1)

    def insert(n):
        with contextlib.suppress(tb.Unavailable):  # a busy machine can be silent for this long
            replay.insert(numbered(n, n + 1))
            replay.flush()
            return contents(replay) == [n]

    until(lambda: insert(0))
    proxy.stall()
    with pytest.raises(tb.Unavailable):
        for _ in itertools.count():
            replay.insert(numbered(1, 2))
    mend(proxy)
    until(lambda: insert(2))


def test_a_client_whose_socket_closes_leaves_no_waiting_request(remote, client, proxy):
    replay = client.replay("t", capacity=10)
    in_thread(remote.replay("t").sample, 5)
    until_waiting(replay)
    proxy.stall()
    proxy.cut()
    until(lambda: "remote" not in [peer["name"] for peer in client.stats()["clients"]], timeout=20)  # under a lease
    replay.insert(numbered(0, 1))
    assert (len(replay), stats_of(replay)["samples"]) == (1, 0)
