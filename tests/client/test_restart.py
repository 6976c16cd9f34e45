"""A broker is killed, and another takes its address: the data is gone, and the clients carry on."""

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, Restartable, contents, in_thread, numbered, stats_of, until, until_waiting


@pytest.fixture
def site(vacant_address):
    site = Restartable(vacant_address)
    site.start()
    yield site
    site.broker.close()


def test_actors_and_the_learner_carry_on_with_weights_that_start_again(connect, site, shm):
    learner, actor, target = connect(site.address, shm=shm), connect(site.address, shm=shm), np.zeros(100_000)
    table, weights = learner.replay("t", capacity=4, alpha=0.6), learner.weights("w")
    writer, subscribers = actor.replay("t"), [actor.weights("w").subscribe(push=push) for push in (True, False)]
    writer.insert(numbered(0, 1, 100_000))
    weights.publish(np.ones_like(target), version=50)
    assert [subscriber.load_into(target, wait=True) for subscriber in subscribers] == [50, 50]
    batches = table.batches(1, prefetch=2)
    old = next(batches)
    table.update_priorities(old.ids, [1])
    table.flush()
    writer.flush()

    site.kill()
    writer.insert(numbered(1, 2, 100_000))
    table.update_priorities(old.ids, [0])
    waiting = in_thread(subscribers[0].load_into, target, wait=True)
    site.start()

    until(lambda: next(batches).data["n"] == 1)
    assert weights.publish(np.full_like(target, 2)) == 1
    assert (waiting.result(PATIENCE), target[-1]) == (1, 2)
    assert until(lambda: subscribers[1].load_into(target)) == 1
    table.flush()
    assert (stats_of(table)["inserts"], stats_of(table)["updates"]) == (1, 0)
    assert (old.data["obs"] == 0).all()


def test_clients_reopen_what_they_had_opened_and_nothing_else(connect, site):
    with connect(site.address) as creator:
        for name in "attached", "conflicted", "deleted":
            assert len(creator.replay(name, capacity=7, min_size=2)) == 0
    client = connect(site.address)
    attached, conflicted, deleted = (client.replay(name) for name in ("attached", "conflicted", "deleted"))
    assert conflicted.settings == deleted.settings
    deleted.delete()
    with pytest.raises(tb.Invalid):
        len(client.replay("conflicted", capacity=99))
    sample = in_thread(attached.sample, 1)
    until_waiting(attached)

    site.kill()
    site.start()

    attached.insert(numbered(0, 2))
    assert contents(attached) == [0, 1]
    assert sample.result(PATIENCE).data["n"] in (0, 1)
    assert (attached.settings["capacity"], attached.settings["min_size"]) == (7, 2)
    assert stats_of(deleted) == {}
    assert conflicted.settings["capacity"] == 7, "settings that were refused must not come back"


def test_an_actor_keeps_acting_on_its_weights_while_the_broker_is_down(connect, site):
    weights, target = connect(site.address).weights("w"), np.zeros(1)
    subscriber = weights.subscribe(push=True)
    weights.publish(np.ones(1))
    assert subscriber.load_into(target) == 1
    site.kill()
    assert in_thread(lambda: {subscriber.load_into(target) for _ in range(100)}).result(20) == {None}


def test_an_actor_reopens_the_table_of_the_latest_run_with_its_fields(connect, site):
    learner, writer = connect(site.address), connect(site.address).replay("t")
    for capacity in 100, 200:
        learner.reset()
        learner.replay("t", capacity=capacity).flush()
        assert len(learner.replay("t")) == len(writer) == 0
        writer.insert(numbered(0, 1))
        writer.flush()
    learner.close()
    site.kill()
    site.start()
    assert writer.settings["capacity"] == 200
    assert set(stats_of(writer)["fields"]) == {"n", "obs"}


@pytest.mark.system
def test_an_iterator_does_not_repeat_an_outage_that_is_over(connect, site):
    replay = connect(site.address, timeout=2).replay("t", capacity=4)
    batches = replay.batches(1, prefetch=4)
    with pytest.raises(tb.Unavailable):
        waiting = in_thread(next, batches)
        until_waiting(replay, 4)
        site.kill()
        waiting.result(PATIENCE)
    site.start()
    replay.insert(numbered(3, 4))
    replay.flush()
    assert next(batches).data["n"] == [3]
