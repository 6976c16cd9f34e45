"""Handles shared between threads."""

import itertools
import sys

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until


@pytest.fixture(autouse=True)
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(function, count=4):
    return [future.result(PATIENCE) for future in [in_thread(function, index) for index in range(count)]]


@pytest.mark.parametrize(("width", "each"), [(3, 300), (70_000, 6)])
def test_inserts_are_applied_once_and_in_each_threads_order(client, width, each):
    replay = client.replay("t", capacity=4 * each)

    def insert(thread):
        for n in range(thread * each, (thread + 1) * each):
            replay.insert(numbered(n, n + 1, width))
        replay.flush()

    together(insert)
    assert sorted(contents(replay), key=lambda n: n // each) == list(range(4 * each))
    assert stats_of(replay)["inserts"] == 4 * each


def test_each_thread_gets_the_reply_to_its_own_call(client):
    replay = client.replay("t", capacity=4)
    replay.insert(numbered(0, 4))
    assert together(lambda thread: {len(replay.sample(thread + 1).ids) for _ in range(50)}) == [{1}, {2}, {3}, {4}]


def test_one_iterator_gives_each_batch_to_one_thread(client):
    replay = client.replay("t", capacity=10_000)
    replay.insert(numbered(0, 10_000))
    with replay.batches(8) as batches:
        taken = together(lambda _: [tuple(sample.ids) for sample in itertools.islice(batches, 25)])
    assert len(set(itertools.chain(*taken))) == 100


def test_publishers_never_share_a_version(client):
    weights = client.weights("w")
    versions = together(lambda _: [weights.publish(0) for _ in range(20)])
    assert sorted(itertools.chain(*versions)) == list(range(1, 81))


def test_of_threads_that_fill_one_target_one_loads_each_version(client):
    weights, target = client.weights("w"), np.zeros(100_000)
    subscriber = weights.subscribe()
    for version in range(1, 11):
        weights.publish(np.full_like(target, version))
        assert [loaded for loaded in together(lambda _: subscriber.load_into(target)) if loaded] == [version]
        assert (target == version).all()


def test_closing_under_busy_threads_ends_each_with_an_error(client):
    replay, weights = client.replay("t", capacity=100), client.weights("w")
    subscriber, target, batches = weights.subscribe(), np.zeros(1), replay.batches(2)
    calls = [
        lambda: replay.insert(numbered(0, 1)),
        lambda: replay.sample(1),
        lambda: next(batches),
        lambda: weights.publish(np.ones(1)),
        lambda: subscriber.load_into(target, wait=True),
    ]
    threads = [in_thread(lambda call: [call() and None for _ in itertools.count()], call) for call in calls]
    until(lambda: stats_of(replay).get("samples") and subscriber.version)
    client.close()
    assert [type(thread.exception(PATIENCE)) for thread in threads] == [tb.Error] * 5
