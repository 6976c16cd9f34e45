"""What a client keeps for a resource ends when the resource is removed, and not before it has done its duty."""

import gc

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, contents, numbered, until


def kept(client):
    gc.collect()
    return {(state.kind, state.name) for state in client._connector.connection.registry.states()}


def use_one_of_each(client):
    replay, queue, weights = client.replay("t", capacity=4), client.queue("q", capacity=1), client.weights("w")
    replay.insert(numbered(0, 2))
    replay.sample(2)
    queue.put(1)
    queue.pop()
    weights.publish(np.ones(2))
    weights.subscribe(push=True).latest()
    return replay, queue, weights


def test_deleting_a_resource_ends_its_state_alone(client):
    handles = use_one_of_each(client)
    left = {("replay", "t"), ("queue", "q"), ("weights", "w")}
    assert kept(client) == left
    for handle in handles:
        handle.delete()
        left.remove((handle._kind, handle.name))
        until(lambda: kept(client) == left)


def test_another_clients_reset_ends_every_state(client, connect):
    use_one_of_each(client)
    connect().reset()
    until(lambda: not kept(client))


def test_a_subscriber_holds_its_state_through_a_deletion(client):
    weights, target = client.weights("w"), np.zeros(1)
    subscriber = weights.subscribe()
    weights.delete()
    assert kept(client) == {("weights", "w")}
    weights.publish(np.ones(1))
    assert subscriber.load_into(target, wait=True, timeout=PATIENCE) == 1


def test_a_failure_outlives_its_table_until_it_is_raised(client, connect):
    replay = client.replay("t", capacity=10, samples_per_insert=1, slack=0)
    for n in range(3):  # The limiter holds the last of them.
        replay.insert(numbered(n, n + 1))
    assert len(replay) == 2
    connect().replay("t").delete()
    until(lambda: replay._connector.connection.registry.states("replay", "t")[0].last_removal)
    gc.collect()
    with pytest.raises(tb.Finished, match="removed while this write was waiting"):
        replay.flush()


def test_a_new_state_never_reuses_an_image_number_that_the_broker_remembers(client):
    replay = client.replay("t", capacity=4, frames={"obs": 1})
    replay.insert(numbered(0, 1, width=300))
    replay.flush()
    connection = client._connector.connection
    connection.post(lambda: connection.registry.remove("replay", "t", 1))  # The notice of an earlier table comes late.
    until(lambda: not kept(client))
    replay.insert(numbered(1, 2, width=300))
    assert contents(replay) == [0, 1]


def test_handles_with_other_settings_write_in_one_order(client):
    handles = client.replay("t", capacity=100), client.replay("t")
    for n in range(100):
        handles[n % 2].insert(numbered(n, n + 1))
    assert contents(handles[0]) == list(range(100))
