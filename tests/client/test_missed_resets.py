"""A reset or a deletion reaches the clients that were away, and nothing of the old run lands in the next."""

import math

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import CHUNK
from tensorbroker.client.io_thread import IoThread
from tensorbroker.client.weights.state import WeightsState
from tensorbroker.core import removals
from tensorbroker.protocol import Call
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until
from tests.proxy import REPLIES, REQUESTS, Proxy

LARGE = np.zeros(6 * CHUNK, np.uint8)


@pytest.fixture(params=["reset", "delete"])
def remove(request):
    return lambda client, handle: client.reset() if request.param == "reset" else handle.delete()


def cut_off(proxy, client):
    proxy.stall()
    proxy.cut()
    until(lambda: not client._connector.connection.status.online)


def come_back(proxy, client):
    proxy.resume()
    len(client.store())


def test_a_client_that_was_away_drops_the_old_fields_and_its_prefetched_samples(connect, client, proxy, remove):
    away = connect(proxy.address)
    table = away.replay("t", capacity=10)
    table.insert(numbered(0, 3))
    with table.batches(2) as batches:
        next(batches)
        until(lambda: stats_of(table)["samples"] == 10)
        cut_off(proxy, away)
        remove(client, client.replay("t"))
        come_back(proxy, away)
        table.insert({"other": np.ones(1)})
        assert list(next(batches).data) == ["other"]


def test_a_client_that_was_away_drops_its_prefetched_items_and_keeps_those_of_other_queues(connect, client, proxy):
    away = connect(proxy.address)
    queues = [away.queue(name, capacity=10) for name in ("deleted", "kept")]
    iterators = [queue.batches(1, collate="list") for queue in queues]
    for queue, iterator in zip(queues, iterators, strict=True):
        for item in range(3):
            queue.put(item)
        assert next(iterator) == [0]
    cut_off(proxy, away)
    client.queue("deleted").delete()
    come_back(proxy, away)
    queues[0].put("new")
    assert [next(iterator) for iterator in iterators] == [["new"], [1]]


def test_a_sample_whose_reply_was_lost_before_the_removal_is_not_handed_over_after_it(connect, client, proxy, remove):
    away, table = connect(proxy.address), client.replay("t", capacity=10)
    table.insert(numbered(0, 1))
    with away.replay("t").batches(1, prefetch=1) as batches:
        next(batches)
        len(away.store())
        proxy.stall(REPLIES)
        next(batches)
        until(lambda: stats_of(table)["samples"] == 3)
        remove(client, table)
        table.insert(numbered(7, 8))
        proxy.cut()
        come_back(proxy, away)
        assert next(batches).data["n"].tolist() == [7]


def test_writes_from_before_a_missed_removal_fail_and_later_ones_arrive(connect, client, proxy, remove):
    away = connect(proxy.address)
    table, connection = away.replay("t", capacity=10), away._connector.connection
    table.insert(numbered(0, 1))
    table.flush()
    cut_off(proxy, away)
    table.insert(numbered(1, 2))
    with pytest.raises(tb.Timeout):
        table.flush(timeout=0)
    remove(client, client.replay("t"))
    with pytest.raises(tb.Timeout):  # The client knows the removal's time only to within a message's journey.
        client.store().wait("never", timeout=0.5)
    later = in_thread(away.store().add, "n")
    until(lambda: any(call.header["op"] == "store.add" for call in list(connection._io.session.calls.values())))
    proxy.resume()
    with pytest.raises(tb.Finished, match="removed"):
        table.flush()
    later.result(PATIENCE)
    assert len(table) == 0


@pytest.mark.system
def test_a_removal_is_remembered_across_a_restart(connect, tmp_path, vacant_address):
    options = {"bind": vacant_address, "data_dir": tmp_path}
    with Proxy(vacant_address) as proxy:
        away, owner = connect(proxy.address), connect(vacant_address)
        with tb.serve(**options):
            away.replay("t", capacity=10).insert(numbered(0, 1))
            away.replay("t").flush()
            cut_off(proxy, away)
            owner.reset()
        with tb.serve(**options):
            come_back(proxy, away)
            assert owner.stats()["namespaces"] == {}
            away.replay("t", capacity=5).insert(np.ones(2))
            assert len(away.replay("t")) == 2


def test_a_client_that_may_have_missed_a_forgotten_removal_is_told_to_trust_nothing(monkeypatch):
    monkeypatch.setattr(removals, "_MOST", 2)
    log = removals.RemovalLog()
    forgotten = [log.add(removals.Removal(space, "queue", "q"), tick) for tick, space in enumerate("abc", 1)]
    assert forgotten == [None, None, ("a", "queue", "q")]
    assert log.missed("a", 0, 9) == [(None, "", float("inf"))]
    assert (log.missed("a", 2, 9), log.missed("c", 2, 9)) == ([], [("queue", "q", 6 * removals.TICK)])


def _publish(weights):
    weights.publish(LARGE)
    weights.flush()


def _insert(table, rows):
    table.insert(LARGE.reshape(rows, -1))
    table.flush()


UPLOADS = {
    "put": (lambda client: client.queue("x", capacity=1), lambda queue: queue.put(LARGE)),
    "set": (lambda client: client.store("x"), lambda store: store.update(k=LARGE)),
    "publish": (lambda client: client.weights("x"), _publish),
    "one large item": (lambda client: client.replay("x", capacity=1), lambda table: _insert(table, 1)),
    "many messages": (lambda client: client.replay("x", capacity=96), lambda table: _insert(table, 96)),
}


@pytest.mark.parametrize("upload", UPLOADS)
def test_a_large_write_that_is_on_its_way_does_not_land_in_the_next_run(
    connect, client, proxy, namespace, upload, remove
):
    handle_of, write = UPLOADS[upload]
    proxy.stall_after(3 * CHUNK, REQUESTS)
    written = in_thread(write, handle_of(connect(proxy.address, shm=False)))
    until(lambda: proxy.held[REQUESTS] and (upload != "many messages" or stats_of(client.replay("x"))["size"]))
    remove(client, handle_of(client))
    proxy.resume()
    with pytest.raises(tb.Finished, match="removed"):
        written.result(PATIENCE)
    assert namespace not in client.stats()["namespaces"]


def test_an_insert_whose_first_message_is_on_its_way_does_not_land_in_the_next_run(connect, client, proxy):
    table = connect(proxy.address, shm=False).replay("x", capacity=96, like=LARGE.reshape(96, -1)[0])
    len(table)
    proxy.stall_after(1 << 20, REQUESTS)
    written = in_thread(_insert, table, 96)
    until(lambda: proxy.held[REQUESTS])
    client.reset()
    proxy.resume()
    with pytest.raises(tb.Finished, match="removed"):
        written.result(PATIENCE)
    assert len(table) == 0


def test_a_client_that_cannot_know_what_it_missed_gives_up_no_version(connect, client, proxy, monkeypatch):
    learner = connect(proxy.address, shm=False)
    weights, welcome = learner.weights("w"), IoThread._welcome
    weights.publish(0)
    unsure = {"missed": [(None, "", math.inf)]}
    monkeypatch.setattr(IoThread, "_welcome", lambda io, header, now: welcome(io, header | unsure, now))
    proxy.cut_after(CHUNK, REQUESTS)
    _publish(weights)
    assert (proxy.connections, stats_of(weights)["version"]) == (2, 2)


def test_a_version_that_waits_its_turn_does_not_land_in_the_next_run(connect, client):
    learner = connect(shm=False)
    weights, uploader = learner.weights("w"), learner._connector.connection.resource(WeightsState, "w").uploader
    weights.publish(0)
    uploader.in_flight.append(blocker := Call({}))  # It stands for an upload that is about to end.
    blocker.finish()
    assert weights.publish(LARGE) == 2
    client.reset()
    len(learner.store())
    uploader.in_flight.clear()
    with pytest.raises(tb.Finished, match="removed"):
        weights.flush()
    assert weights.publish(0) == 1


def test_a_large_insert_that_begins_after_a_reset_is_whole(connect, client):
    table = connect(shm=False).replay("t", capacity=3000)
    for _ in range(2):
        table.insert(numbered(0, 3000, 1000))
        assert contents(table) == list(range(3000))
        client.reset()


def test_an_iterator_goes_on_and_leaves_a_write_that_a_reset_refused_to_flush(connect, client, proxy):
    away = connect(proxy.address)
    table = away.replay("t", capacity=10)
    table.insert(numbered(0, 1))
    with table.batches(1) as batches:
        next(batches)
        cut_off(proxy, away)
        table.insert(numbered(1, 2))
        with pytest.raises(tb.Timeout):
            table.flush(timeout=0)
        client.reset()
        client.replay("t", capacity=10).insert(numbered(7, 8))
        come_back(proxy, away)
        assert [next(batches).data["n"].tolist() for _ in range(2)] == [[7], [7]]
    with pytest.raises(tb.Finished, match="removed"):
        table.flush()
