"""Namespaces, and `finish`, `reset` and `delete`."""

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until, until_waiting

HUGE = 1_200_000  # an item this wide travels in chunks


def test_namespaces_do_not_see_each_other(connect, namespace):
    ours, theirs = connect(), connect(namespace=f"{namespace}-other")
    replay = ours.replay("t", capacity=10)
    replay.insert(numbered(0, 2))
    ours.weights("w").publish(1)
    assert len(theirs.replay("t", capacity=99)) == 0
    assert theirs.weights("w").publish(2) == 1
    theirs.finish()
    theirs.reset()
    assert contents(replay) == [0, 1]
    assert ours.weights("w").subscribe().latest().data == 1


def test_after_finish_inserts_and_samples_raise_and_iterators_stop(client):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 2))
    batches = replay.batches(1, prefetch=2)
    next(batches)
    client.finish()
    assert len(list(batches)) <= 2
    with pytest.raises(tb.Finished):
        replay.sample(1)
    with pytest.raises(tb.Finished):
        replay.insert(numbered(2, 3))
        replay.flush()
    assert len(replay) == 2


def test_close_raises_what_a_last_insert_met(connect):
    client = connect()
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 1))
    replay.flush()
    connect().finish()
    replay.insert(numbered(1, 2))
    with pytest.raises(tb.Finished):
        client.close()


def test_after_finish_weights_can_be_published_and_read_but_not_waited_for(client):
    weights = client.weights("w")
    weights.publish("first")
    waiting = in_thread(weights.subscribe().latest, 5)
    until_waiting(weights)
    client.finish()
    assert isinstance(waiting.exception(PATIENCE), tb.Finished)
    assert weights.publish("last") == 2
    assert weights.subscribe().latest().data == "last"


def test_after_finish_nobody_waits_for_a_creator(client):
    sample = in_thread(client.replay("t").sample, 1)
    client.finish()
    assert isinstance(sample.exception(PATIENCE), tb.Finished)


@pytest.mark.parametrize("width", [3, HUGE])
def test_finish_comes_after_the_same_clients_inserts(connect, shm, width):
    client = connect(shm=shm)
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 2, width))
    client.finish()
    replay.flush()
    assert len(replay) == 2


@pytest.mark.parametrize("width", [3, HUGE])
@pytest.mark.parametrize("how", ["reset", "delete"])
def test_emptying_comes_after_the_same_clients_inserts(connect, how, width):
    client = connect(shm=False)
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 2, width))
    client.reset() if how == "reset" else replay.delete()
    replay.flush()
    assert len(replay) == 0


def test_reset_empties_the_namespace_and_starts_a_new_run(client, namespace):
    replay, weights = client.replay("t", capacity=10), client.weights("w")
    replay.insert(numbered(0, 2))
    weights.publish(1, version=9)
    client.finish()
    client.reset()
    assert namespace not in client.stats()["namespaces"]
    replay.insert(numbered(5, 6, width=8))
    assert contents(replay) == [5]
    assert weights.publish(1) == 1


def test_reset_forgets_that_an_insert_met_the_end_of_the_last_run(client):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 1))
    client.finish()
    replay.insert(numbered(1, 2))
    client.reset()
    replay.insert(numbered(2, 3))
    assert contents(replay) == [2]


def test_a_sample_that_waits_through_a_reset_is_served_by_the_new_run(connect):
    replay, other = connect().replay("t", capacity=10), connect()
    sample = in_thread(replay.sample, 1)
    until_waiting(replay)
    other.reset()
    other.replay("t", capacity=10).insert(numbered(7, 8))
    assert sample.result(PATIENCE).data["n"] == 7


def test_a_deleted_table_can_be_made_again_with_other_settings(client):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 2))
    replay.delete()
    replay.delete()
    assert stats_of(replay) == {}
    again = client.replay("t", capacity=3, alpha=0.5)
    again.insert(np.ones(1), [2])
    assert (len(again), again.settings["capacity"]) == (1, 3)


def test_an_insert_that_waits_for_a_creator_does_not_hold_up_finish(connect, proxy):
    writer, creator = connect(proxy.address), connect()
    assert len(creator.replay("t", capacity=5, like=np.ones(1))) == 0
    writer.replay("t").insert(np.ones((1, 1)))
    writer.replay("t").flush()
    proxy.stall()
    creator.reset()
    writer.replay("t").insert(np.ones((1, 1)))
    proxy.resume()
    writer.finish(timeout=PATIENCE)
    with pytest.raises(tb.Finished):
        writer.replay("t").flush()


@pytest.mark.parametrize("by_owner", [True, False])
def test_inserts_that_the_limiter_holds_do_not_spill_into_the_next_run(connect, by_owner):
    client = connect()
    replay = client.replay("t", capacity=100, samples_per_insert=1, slack=0)
    for start in range(0, 40, 10):
        replay.insert(numbered(start, start + 10))
    with pytest.raises(tb.Timeout):
        client.replay("t").flush(timeout=0)  # any handle of the table waits for them
    (client if by_owner else connect()).reset()
    if not by_owner:
        with pytest.raises(tb.Finished, match="removed while this write was waiting"):
            replay.flush()
    assert len(replay) == 0


def test_a_waiting_reader_does_not_bring_back_a_deleted_table(client, connect):
    replay = client.replay("t", capacity=100)
    waiting = in_thread(replay.sample, 1)
    until_waiting(replay)
    replay.delete()
    assert connect().replay("t", capacity=200).settings["capacity"] == 200
    with pytest.raises(tb.Invalid, match="capacity=200"):
        waiting.result(PATIENCE)


def test_a_waiting_reader_makes_its_table_again_for_a_writer_who_cannot(client, connect):
    replay = client.replay("t", capacity=100)
    waiting = in_thread(replay.sample, 1)
    until_waiting(replay)
    client.reset()
    connect().replay("t").insert(numbered(7, 8), timeout=PATIENCE)
    assert waiting.result(PATIENCE).data["n"] == [7]


@pytest.mark.parametrize("how", ["reset", "delete", "another's reset"])
def test_an_open_iterator_drops_what_it_prefetched_from_a_removed_table(client, connect, how):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 1))
    with replay.batches(2, timeout=PATIENCE) as batches:
        next(batches)
        {"reset": client.reset, "delete": replay.delete, "another's reset": connect().reset}[how]()
        assert len(replay) == 0
        replay.insert(numbered(7, 8))
        assert [next(batches).data["n"].tolist() for _ in range(6)] == [[7, 7]] * 6


def test_an_open_iterator_drops_items_from_before_a_reset_but_not_for_another_queue(client):
    queue, other = client.queue("q", capacity=8), client.queue("other", capacity=1)
    for item in range(4):
        queue.put(item)
    with queue.batches(1, collate="list", timeout=PATIENCE) as batches:
        assert next(batches) == [0]
        other.delete()
        assert next(batches) == [1]
        client.reset()
        for item in "ab":
            queue.put(item)
        assert [next(batches), next(batches)] == [["a"], ["b"]]


def test_inserts_go_out_unasked_after_a_backlog_has_failed(client, connect):
    replay, other = client.replay("t", capacity=100, samples_per_insert=1, slack=1), connect()
    for start in range(0, 60, 10):  # the limiter holds the second, and the last ones stay in the client
        replay.insert(numbered(start, start + 10))
    until_waiting(other.replay("t"))
    other.finish()
    with pytest.raises(tb.Finished):
        until(lambda: replay.insert(numbered(0, 0)))
    client.reset()
    replay.insert(numbered(0, 1))
    until(lambda: stats_of(other.replay("t")).get("size") == 1)
