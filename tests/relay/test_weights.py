"""Each version comes to a relay once, and reaches its clients as it would from the broker."""

import itertools
import sys
import time

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client.weights.subscription import PUSHES
from tests.helpers import PATIENCE, in_thread, stats_of, until, until_waiting
from tests.peer import Peer
from tests.proxy import REPLIES, Proxy

LARGE = 1 << 17  # float64s: a megabyte


@pytest.fixture
def metered(proxy):
    """A relay whose whole traffic with the broker passes through `proxy`."""
    with tb.serve(upstream=proxy.address) as relay:
        yield relay


@pytest.mark.parametrize("push", [None, True, False])
def test_many_subscribers_cost_one_fetch_a_version(connect, relay, shm, push):
    weights = connect().weights("w")
    subscribers = [connect(relay.address, shm=shm).weights("w").subscribe(push=push) for _ in range(3)]
    targets = np.zeros((3, LARGE))
    pairs = list(zip(subscribers, targets, strict=True))
    for version in range(1, 5):
        weights.publish(np.full(LARGE, float(version)), meta=version)
        assert [subscriber.load_into(target, wait=True) for subscriber, target in pairs] == [version] * 3
        assert (targets == version).all()
    assert subscribers[0].latest().meta == 4
    assert (stats_of(weights)["fetches"], stats_of(weights)["pushes"]) == (4, 0)


@pytest.mark.parametrize("push", [None, True, False])
def test_polling_finds_each_version_even_after_finish_and_reset(connect, relay, push):
    learner, target = connect(), np.zeros(3)
    learner.weights("w").publish(np.ones(3))
    subscriber = connect(relay.address).weights("w").subscribe(push=push)
    assert subscriber.load_into(target) == 1
    for step, event in enumerate([lambda: None, learner.finish, learner.reset, lambda: None], 2):
        event()
        version = learner.weights("w").publish(np.full(3, float(step)))
        assert (until(lambda: subscriber.load_into(target)), target[0]) == (version, step)


def test_latest_is_the_brokers_newest_at_once(connect, relay):
    weights, subscriber = connect().weights("w"), connect(relay.address).weights("w").subscribe()
    for version in range(1, 20):
        assert weights.publish(version) == subscriber.latest().data


def test_a_wait_times_out_with_the_brokers_reason_and_ends_at_finish(connect, client, relay):
    subscriber = connect(relay.address).weights("w").subscribe()
    with pytest.raises(tb.Timeout, match="nobody has published"):
        subscriber.latest(timeout=0.01)
    waiting = in_thread(subscriber.latest)
    client.finish()
    assert isinstance(waiting.exception(PATIENCE), tb.Finished)


def test_only_the_keys_that_a_host_follows_cross_and_once(connect, proxy, metered):
    weights, model = connect().weights("w"), {key: np.full(LARGE, float(key)) for key in "1234"}
    one, two = (connect(metered.address).weights("w").subscribe(only=keys) for keys in (["1"], ["1", "2"]))
    weights.publish(model)
    assert (one.latest().version, two.latest().version) == (1, 1)
    before = proxy.forwarded[REPLIES]
    weights.publish(model)
    assert (list(one.latest().data), two.latest().data["2"][-1]) == (["1"], 2)
    assert 2 << 20 < proxy.forwarded[REPLIES] - before < 2.1 * (1 << 20)
    assert connect(metered.address).weights("w").subscribe().latest().data["4"][-1] == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")
def test_a_hosts_subscribers_map_one_segment_of_the_relay(connect, relay):
    connect().weights("w").publish(np.ones(3 * LARGE))
    subscribers = [connect(relay.address).weights("w").subscribe() for _ in range(3)]
    assert all(subscriber.latest().data.all() for subscriber in subscribers)
    (segment,) = {subscriber._state.subscription.held.tree.segment for subscriber in subscribers}
    assert segment is not None


def test_relays_chain(connect, relay):
    weights, size = connect().weights("w"), 20 * LARGE  # enough chunks to be paced
    with tb.serve(upstream=relay.address) as second:
        clients = [connect(address, shm=shm) for address in (relay.address, second.address) for shm in (True, False)]
        for version in 1, 2:
            weights.publish(np.arange(size) + version)
            weights.flush()
            for client in clients:
                assert (client.weights("w").subscribe().latest().data == np.arange(size) + version).all()
        assert stats_of(weights)["fetches"] == 2
        assert clients[-1].weights("w").publish(np.ones(size)) == 3
        assert weights.subscribe().latest(3).data.all()
        for client in clients:
            client.close()


def test_a_download_that_is_cut_begins_again(connect, proxy, metered):
    weights, subscriber = connect().weights("w"), connect(metered.address).weights("w").subscribe()
    waiting = in_thread(subscriber.latest)
    until_waiting(weights, 2)  # the subscriber, and the relay's own watch
    proxy.cut_after(1 << 19, REPLIES)
    weights.publish(np.arange(LARGE))
    assert (waiting.result(PATIENCE).data == np.arange(LARGE)).all()


def test_weights_above_the_relays_memory_are_refused_with_the_reason(connect, shared_broker):
    connect().weights("w").publish(np.ones(LARGE))
    with tb.serve(upstream=shared_broker.address, max_memory="1MB") as small, connect(small.address) as client:
        with pytest.raises(tb.LimitExceeded, match="relay's max_memory is 1,000,000"):
            client.weights("w").subscribe().latest()
        assert len(client.store()) == 0


@pytest.mark.parametrize("durable", [False, pytest.param(True, marks=pytest.mark.system)])
def test_a_version_still_crosses_once_after_the_broker_has_restarted(connect, vacant_address, tmp_path, durable):
    with tb.serve(upstream=vacant_address) as relay, connect(relay.address) as client:
        subscriber, target, weights = client.weights("w").subscribe(), np.zeros(3), client.weights("w")
        for run in range(2):
            with tb.serve(bind=vacant_address, data_dir=tmp_path if durable else None):
                if durable and run:
                    assert subscriber.latest().data[0] == 3
                before = stats_of(weights).get("fetches", 0)
                for step in range(4 * run, 4 * run + 4):
                    weights.publish(np.full(3, float(step)))
                    until(lambda: subscriber.load_into(target))
                    assert (target == step).all()
                    until_waiting(weights)  # one watch, and none left from the last broker
                until(lambda: subscriber._state.subscription.state is PUSHES)
                assert stats_of(weights)["fetches"] - before == 4


@pytest.mark.parametrize("event", ["cut", "delete"])
def test_notices_resume_without_another_publish(connect, brisk_broker, event):
    weights = connect(brisk_broker.address).weights("w")
    weights.publish(np.ones(3))
    with (
        Proxy(brisk_broker.address) as proxy,
        tb.serve(upstream=proxy.address) as relay,
        connect(relay.address) as client,
    ):
        subscriber = client.weights("w").subscribe()
        feed = subscriber._state.subscription
        until(lambda: feed.announced[1] == 1 and feed.state is PUSHES)  # so that no echo of it is still on its way
        until_waiting(weights)
        proxy.cut() if event == "cut" else weights.delete()
        for _ in range(3):
            now = time.monotonic()
            until(lambda now=now: feed.heard > now)


def test_a_relay_stops_watching_when_its_subscribers_have_left(connect, relay):
    weights = connect().weights("w")
    weights.publish(1)
    with connect(relay.address) as client:
        subscriber = client.weights("w").subscribe()
        subscriber.latest()
        until_waiting(weights)
    until(lambda: stats_of(weights)["waiting"] == 0, timeout=20)  # well within the lease


def test_one_clients_senseless_keys_do_not_fail_anothers_download(connect, relay, namespace):
    weights, subscriber = connect().weights("w"), connect(relay.address).weights("w").subscribe(only="a", push=False)
    weights.publish({"a": 1})
    with Peer(relay.address, namespace) as peer:
        size = peer.greet()["limits"]["header_bytes"] // 2
        for only in [], ["x" * size], ["y" * size], ["z" * size]:
            assert peer.ask("weights.fetch", name="w", min_version=1, only=only)["stamp"][1] == 1
        weights.publish({"a": 2})
        assert subscriber.latest().data == {"a": 2}


@pytest.mark.system
def test_many_subscribers_get_whole_versions_in_order_from_a_learner_that_never_rests(connect, relay):
    def follow(subscriber, keys):
        target, seen = {key: np.zeros(LARGE) for key in keys}, [0]
        while len(seen) <= 10:
            if version := subscriber.load_into(target, wait=len(seen) % 2 == 0):
                assert version > seen[-1]
                assert all((array == version).all() for array in target.values())
                seen.append(version)

    weights, version = connect().weights("w"), 0
    followers = [
        in_thread(follow, connect(relay.address, shm=shm).weights("w").subscribe(only=only, push=push), only or "ab")
        for shm, only, push in itertools.product([True, False], [None, "a"], [None, True, False])
    ]
    while not all(follower.done() for follower in followers):
        version += 1
        weights.publish({key: np.full(LARGE, float(version)) for key in "ab"})
    assert [follower.result() for follower in followers] == [None] * 12
