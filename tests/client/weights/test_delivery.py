"""How versions reach subscribers: pushed on PUB, or fetched over ROUTER."""

import math
import sys
import weakref

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tensorbroker.client.weights.subscription import NOTICES
from tests.helpers import PATIENCE, in_thread, posix_only, start_script, stats_of, until


def test_a_pushed_subscriber_that_keeps_up_never_fetches(connect):
    weights, target = connect(shm=False).weights("w"), np.zeros(1 << 17)
    subscriber = connect(shm=False).weights("w").subscribe(push=True)
    for version in range(1, 101):
        weights.publish(np.full_like(target, version))
        assert (subscriber.load_into(target, wait=True), target[-1]) == (version, version)
    assert (stats_of(weights)["pushes"], stats_of(weights)["fetches"]) == (100, 0)


def test_without_push_only_the_versions_asked_for_are_sent(connect):
    weights, subscriber = connect().weights("w"), connect().weights("w").subscribe(push=False)
    for version in range(1, 11):
        weights.publish(np.full(3, version))
    assert [subscriber.latest().version for _ in range(3)] == [10, 10, 10]
    assert (stats_of(weights)["pushes"], stats_of(weights)["fetches"]) == (0, 1)


def test_by_default_a_small_model_is_pushed_for_as_long_as_the_subscriber_keeps_up(connect):
    weights, subscriber, target = connect().weights("w"), connect().weights("w").subscribe(), np.zeros(3)

    def is_pushed(*, read):
        before = stats_of(weights).get("pushes", 0)
        version = weights.publish(np.ones(3))
        assert not read or subscriber.load_into(target, wait=True) == version
        return stats_of(weights)["pushes"] > before

    until(lambda: is_pushed(read=True))
    until(lambda: not is_pushed(read=False))
    until(lambda: is_pushed(read=True))


@pytest.mark.parametrize("push", [True, False, None])
def test_a_subscriber_that_joins_after_the_only_publish_gets_it(connect, push):
    connect().weights("w").publish(np.ones(3))
    target = np.zeros(3)
    assert connect().weights("w").subscribe(push=push).load_into(target) == 1
    assert target.all()


@pytest.mark.parametrize("push", [True, False, None])
def test_polling_finds_each_new_version(connect, push):
    weights, subscriber, target = connect().weights("w"), connect().weights("w").subscribe(push=push), np.zeros(3)
    for version in range(1, 6):
        weights.publish(np.full(3, float(version)))
        assert (until(lambda: subscriber.load_into(target)), target[0]) == (version, version)


def test_names_that_share_a_prefix_do_not_share_versions(connect):
    learner, subscriber, target = connect(), connect().weights("policy").subscribe(push=True), np.zeros(1)
    learner.weights("policy-target").publish(np.full(1, 9.0), version=9)
    learner.weights("policy").publish(np.ones(1))
    assert (subscriber.load_into(target, wait=True), target) == (1, 1)


@pytest.mark.parametrize("push", [True, False])
def test_versions_are_whole_and_only_move_forward_under_two_publishers(connect, shm, push):
    def publish(weights, sign):
        for step in range(1, 41):
            weights.publish([np.full(150_000, sign * step), np.full(3, sign * step)])

    subscriber = connect(shm=shm).weights("w").subscribe(push=push)
    publishers = [in_thread(publish, connect(shm=shm).weights("w"), sign) for sign in (1, -1)]
    target, last = [np.zeros(150_000, int), np.zeros(3, int)], 0
    while last < 80:
        version = subscriber.load_into(target, wait=True, timeout=PATIENCE)
        assert version > last
        assert (target[0] == target[1][0]).all()
        last = version
    for publisher in publishers:
        publisher.result(PATIENCE)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_subscriber_that_cannot_reach_pub_fetches(connect, vacant_address):
    # Clients look for PUB on the host that they know the broker by, where this port is vacant.
    with tb.serve(pub=vacant_address.replace("127.0.0.1", "127.0.0.2")) as broker:
        weights, target = connect(broker.address).weights("w"), np.zeros(3)
        subscriber = connect(broker.address).weights("w").subscribe()
        for version in range(1, 4):
            weights.publish(np.ones(3))
            assert subscriber.load_into(target) == version
        assert stats_of(weights)["fetches"] == 3


@posix_only
def test_a_paused_subscriber_gets_the_newest_and_costs_the_broker_no_memory(connect, broker, namespace):
    script = """
        import sys, numpy as np, tensorbroker as tb
        subscriber = tb.connect(sys.argv[1], namespace=sys.argv[2], shm=False).weights("w").subscribe(push=True)
        target = np.zeros(16_000)
        print(subscriber.load_into(target, wait=True))
        input()
        while target[-1] < 1001:
            subscriber.load_into(target)
        print(subscriber.version, target.min())
    """
    client = connect(broker.address, shm=False)
    weights = client.weights("w")
    weights.publish(np.ones(16_000))
    with start_script(script, broker.address, namespace) as child:
        assert child.stdout.readline() == "1\n"
        psutil.Process(child.pid).suspend()
        before = client.stats()["broker"]["rss_bytes"]
        for version in range(2, 1002):  # 128 MB in all
            weights.publish(np.full(16_000, float(version)))
        assert client.stats()["broker"]["rss_bytes"] - before < 32 << 20
        psutil.Process(child.pid).resume()
        assert child.communicate("\n", PATIENCE)[0] == "1001 1001.0\n"


def test_a_late_push_of_removed_weights_neither_loads_nor_spins(connect):
    client, target = connect(), np.zeros(1)
    weights, subscriber = client.weights("w"), client.weights("w").subscribe()
    weights.publish(np.ones(1))
    subscriber.latest()
    subscription = subscriber._state.subscription
    late = subscription.held
    weights.publish(np.full(1, 2.0))
    assert subscriber.load_into(target, wait=True) == 2
    weights.delete()
    until(lambda: subscription.held is None)
    # This is as if PUB had just delivered it.
    subscription.copy.version, subscription.newest, subscription.heard = late, late.stamp, math.inf
    assert (in_thread(subscriber.load_into, target).result(PATIENCE), target[0]) == (None, 2)


def test_a_dropped_subscriber_is_pushed_nothing_more_and_its_version_is_freed(connect, client):
    weights, actor = client.weights("w"), connect(shm=False)
    subscriber = actor.weights("w").subscribe(push=True)
    weights.publish(np.ones(3))
    subscriber.load_into(np.zeros(3), wait=True)
    held = weakref.ref(subscriber._state.subscription.held.tree)
    del subscriber

    def is_pushed():
        before = stats_of(weights)["pushes"]
        weights.publish(np.ones(3))
        return stats_of(weights)["pushes"] > before

    until(lambda: held() is None and not is_pushed())
    successor = actor.weights("w").subscribe(push=True)
    until(is_pushed)
    assert successor.latest().version == stats_of(weights)["version"]


def test_a_subscriber_of_many_weights_hears_of_every_one_of_a_burst(connect, client):
    league, actor = [client.weights(str(n)) for n in range(64)], connect()
    subscribers = [actor.weights(each.name).subscribe(push=False) for each in league]
    for subscriber in subscribers:
        subscriber.load_into(np.zeros(1))
    subscriptions = [subscriber._state.subscription for subscriber in subscribers]
    until(lambda: all(each.state is NOTICES for each in subscriptions))
    for published in [in_thread(each.publish, np.ones(1)) for each in league]:
        published.result(PATIENCE)
    until(lambda: all(each.announced[1] == 1 for each in subscriptions))
