"""Deltas reach a relay, which makes the whole version for its host and passes them on to any other."""

import contextlib
import sys

import pytest

import tensorbroker as tb
from tensorbroker.wire import codec
from tests.helpers import Restartable, in_thread, stats_of, until
from tests.models import LARGE, follows, model, size_of, step
from tests.proxy import REPLIES, Proxy


def publish(weights, tree):
    weights.publish(tree, delta=True)
    weights.flush()


def test_only_the_changes_cross_each_link_of_two_relays_and_reach_every_sort_of_subscriber(connect, proxy):
    with contextlib.ExitStack() as stack:
        near = stack.enter_context(tb.serve(upstream=proxy.address))
        between = stack.enter_context(Proxy(near.address))
        far = stack.enter_context(tb.serve(upstream=between.address))
        last = stack.enter_context(Proxy(far.address))
        weights, tree = connect().weights("w"), model(LARGE)
        subscribers = [
            connect(near.address).weights("w").subscribe(push=True),
            connect(far.address).weights("w").subscribe(),
            connect(last.address, shm=False).weights("w").subscribe(push=False),
        ]
        part = connect(last.address, shm=False).weights("w").subscribe(only="a", push=False)
        engine = connect(far.address, shm=False).weights("w").subscribe()
        for skipped in 1, 1, 3:
            before = [link.forwarded[REPLIES] for link in (proxy, between, last)]
            for _ in range(skipped):
                publish(weights, step(tree))
            assert all(follows(subscriber, tree) for subscriber in subscribers)
            assert codec.same(part.latest().data["a"], tree["a"])
            assert codec.same(dict(engine.named_tensors())["b.w"], tree["b"]["w"])
            sent = [
                link.forwarded[REPLIES] - earlier for link, earlier in zip((proxy, between, last), before, strict=True)
            ]
            assert tree["step"] == 1 or max(sent) < 0.015 * skipped * size_of(tree)


def test_a_relay_that_has_only_some_keys_fetches_the_others_whole(connect, relay, shm):
    weights, tree, remote = connect().weights("w"), model(100_000), connect(relay.address, shm=shm).weights("w")
    part = remote.subscribe(only="a", push=False)
    for _ in range(2):
        publish(weights, step(tree))
        assert codec.same(part.latest().data["a"], tree["a"])
    for _ in range(2):
        publish(weights, step(tree))
        assert follows(remote.subscribe(), tree)
        assert codec.same(part.latest().data["a"], tree["a"])


@pytest.mark.skipif(sys.platform != "linux", reason="spoils the relay's copy through shared memory")
def test_a_relay_whose_copy_has_gone_bad_fetches_the_whole(connect, relay):
    weights, tree, subscriber = connect().weights("w"), model(100_000), connect(relay.address).weights("w").subscribe()
    publish(weights, tree)
    assert follows(subscriber, tree)
    subscriber._state.subscription.copy.version.tree.frames[0][-1] ^= 1
    publish(weights, step(tree))
    assert (follows(subscriber, tree), stats_of(weights)["fetches"]) == (True, 3)


@pytest.mark.system
def test_a_relay_that_is_killed_in_the_middle_of_a_delta_costs_its_subscribers_nothing(connect, proxy, vacant_address):
    relay, weights, tree = Restartable(vacant_address, upstream=proxy.address), connect().weights("w"), model(LARGE)
    relay.start()
    try:
        subscriber = connect(relay.address, shm=False).weights("w").subscribe(push=False)
        publish(weights, tree)
        assert follows(subscriber, tree)
        proxy.stall_after(1000, REPLIES)
        publish(weights, step(tree, 0.1))
        loading = in_thread(follows, subscriber, tree)
        until(lambda: proxy.held[REPLIES])
        relay.kill()
        proxy.resume()
        relay.start()
        assert loading.result(60)
        publish(weights, step(tree))
        assert follows(subscriber, tree)
    finally:
        relay.kill()
