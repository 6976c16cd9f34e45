"""What is checked as a prefetched batch is handed over, and what happens if the consumer never gets it."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import stats_of, until


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=16, weights="w", max_lag=0)


def fill(queue, versions):
    for item, version in enumerate(versions):
        queue.put(item, version=version)


@pytest.mark.parametrize("size", [1, 5_000_000], ids=["small", "in the background"])
def test_a_prefetched_batch_that_the_learners_own_publish_made_stale_is_dropped(connect, size):
    learner = connect(shm=False)
    queue, weights = learner.queue("q", capacity=16, weights="w", max_lag=0), learner.weights("w")
    weights.publish(0)
    fill(queue, [1, 1, None, 1, 2, 2, 1, 2])
    with queue.batches(2, collate="list") as batches:
        assert next(batches) == [0, 1]
        until(lambda: stats_of(queue)["leased"] == 6)
        weights.publish(np.zeros(size, np.uint8))
        assert [next(batches), next(batches)] == [[2, 4], [5, 7]]
    assert (stats_of(queue)["dropped"]["stale"], stats_of(queue)["redeliveries"]) == (2, 0)


def test_a_version_that_the_consumer_has_only_heard_of_counts_too(connect, client, queue):
    weights, subscriber = connect().weights("w"), client.weights("w").subscribe()
    weights.publish(0)
    fill(queue, [1, 1, 2])
    with queue.batches(1, collate="list") as batches:
        assert next(batches) == [0]
        until(lambda: stats_of(queue)["leased"] == 3)
        subscriber.latest(weights.publish(0))
        assert next(batches) == [2]


def test_a_publish_costs_no_batch_that_is_still_fresh(client, queue):
    client.weights("w").publish(0)
    fill(queue, [2, 2, 2])
    with queue.batches(1, collate="list") as batches:
        next(batches)
        client.weights("w").publish(0)
        assert [next(batches), next(batches)] == [[1], [2]]
    (own,) = client.stats(namespace=queue._connector.options.namespace)["clients"]
    assert own["items_out"] == 3


def test_an_error_of_the_device_uses_up_no_delivery(client, monkeypatch):
    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("a stand-in")

    queue = client.queue("q", capacity=4, max_deliveries=1)
    queue.put(torch.ones(1))
    with queue.batches(1, device="meta") as batches:
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "to", out_of_memory)
            for _ in range(3):
                with pytest.raises(torch.OutOfMemoryError):
                    next(batches)
        assert next(batches).shape == (1, 1)


def test_a_collate_function_uses_up_a_delivery_whatever_it_raises(client):
    def collate(items):
        raise tb.Invalid("the function's own")

    queue = client.queue("q", capacity=4, max_deliveries=1)
    queue.put(0)
    with queue.batches(1, collate=collate) as batches, pytest.raises(tb.Invalid):
        next(batches)
    assert stats_of(queue)["dropped"]["max_deliveries"] == 1
