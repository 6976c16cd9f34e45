"""`max_lag`: rollouts made by weights that are too old are dropped and counted."""

import contextlib

import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, client_on_each_transport, in_thread, stats_of, until_waiting
from tests.shm.helpers import block, drain, mark_of, one_transport

client = client_on_each_transport


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=4, weights="policy", max_lag=1)


def publish(client, version, name="policy"):
    client.weights(name).publish(block(0, 4), version=version)


def outcome(queue):
    """The marks that are delivered, and the number of items dropped as stale."""
    return [mark_of(item) for item in drain(queue)], stats_of(queue)["dropped"]["stale"]


def test_an_item_that_is_too_old_on_arrival_is_dropped(client, queue):
    publish(client, 3)
    for version in range(5):
        queue.put(block(version), version=version)
    assert outcome(queue) == ([2, 3, 4], 2)


def test_a_publish_drops_the_items_that_it_makes_too_old(client, queue):
    for version in 2, 1, 3, 1:
        queue.put(block(version), version=version)
    publish(client, 3)
    assert outcome(queue) == ([2, 3], 2)


def test_a_lag_of_zero_admits_only_the_newest_version(client):
    queue = client.queue("q", capacity=4, weights="policy", max_lag=0)
    publish(client, 2)
    for version in 1, 2:
        queue.put(block(version), version=version)
    assert outcome(queue) == ([2], 1)


def test_an_item_without_a_version_is_never_too_old(client, queue):
    queue.put(block(1))
    publish(client, 100)
    assert outcome(queue) == ([1], 0)


def test_only_the_named_weights_of_the_same_namespace_count(client, connect, namespace, queue):
    queue.put(block(1), version=1)
    publish(client, 100, "critic")
    stranger = connect(namespace=f"{namespace}-other")
    publish(stranger, 100)
    stranger.reset()
    assert outcome(queue) == ([1], 0)


def test_reserve_carries_its_version(client, queue):
    publish(client, 3)
    for version in 1, 2:
        with queue.reserve(like=block(0), version=version) as out:
            out[:] = version
    assert outcome(queue) == ([2], 1)


def test_a_leased_item_that_grew_too_old_is_not_delivered_again(client, queue):
    queue.put(block(1), version=1)
    with contextlib.suppress(KeyError), queue.get():
        publish(client, 3)
        raise KeyError
    assert outcome(queue) == ([], 1)


def test_dropping_stale_items_lets_a_blocked_producer_in(client, queue):
    for _ in range(4):
        queue.put(block(1), version=1)
    put = in_thread(queue.put, block(2), version=2)
    until_waiting(queue)
    publish(client, 3)
    put.result(PATIENCE)
    assert outcome(queue) == ([2], 4)


@pytest.mark.parametrize("version", [-1, 1.5, "1", True])
@one_transport
def test_a_version_must_be_a_whole_number(queue, version):
    with pytest.raises(tb.Invalid, match="version"):
        queue.put(1, version=version)
