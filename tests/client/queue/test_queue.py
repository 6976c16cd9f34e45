"""Putting, getting and popping, and a queue's life from opening to `finish`."""

import contextlib
import pickle

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, client_on_each_transport, in_thread, stats_of, until, until_waiting
from tests.shm.helpers import CHUNKED, LARGE, block, drain, forked, mark_of, one_transport

client = client_on_each_transport


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=8)


def test_items_of_every_size_come_out_in_the_order_they_went_in(queue):
    sizes = [4, CHUNKED, 100_000, LARGE, 64]
    for mark, size in enumerate(sizes):
        queue.put(block(mark, size))
    assert [(mark_of(item), item.nbytes) for item in drain(queue)] == list(enumerate(sizes))


@pytest.mark.parametrize("item", [None, 0, 1.5, "", b"\xff", [], {}, {"a": (1, [None])}], ids=repr)
@one_transport
def test_an_item_needs_no_array(queue, item):
    queue.put(item)
    assert repr(queue.pop()) == repr(item)


def test_leaves_come_back_as_the_kind_they_went_in_as(queue):
    half = torch.randn(LARGE).to(torch.bfloat16)
    queue.put({"half": half, "rest": (np.arange(6).reshape(2, 3).T, np.float32(2), np.empty((0, 3)), "text")})
    item = queue.pop()
    assert item["half"].dtype == torch.bfloat16
    assert torch.equal(item["half"], half)
    transposed, scalar, empty, text = item["rest"]
    assert transposed.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (type(scalar), empty.shape, text) == (np.float32, (0, 3), "text")


def test_a_numpy_client_gets_tensors_as_arrays(queue, connect, shm):
    queue.put(torch.from_numpy(block(3)))
    item = connect(shm=shm, numpy=True).queue("q").pop()
    assert (type(item), mark_of(item)) == (np.ndarray, 3)


@pytest.mark.parametrize("size", [64, LARGE, CHUNKED])
def test_changing_the_source_after_put_changes_nothing(queue, size):
    source = block(0, size)
    for mark in range(3):
        source[:] = mark
        queue.put(source)
    source[:] = -1
    assert [mark_of(item) for item in drain(queue)] == [0, 1, 2]


def test_an_item_that_cannot_be_sent_is_refused_by_its_path(queue):
    with pytest.raises(tb.Invalid, match=r"info\.env"):
        queue.put({"obs": block(1), "info": {"env": object()}})
    assert len(queue) == 0


def test_an_item_counts_until_it_is_acknowledged(queue):
    queue.put(block(1))
    with queue.get() as item:
        assert (mark_of(item), len(queue), stats_of(queue)["leased"]) == (1, 1, 1)
    stats = stats_of(queue)
    assert (len(queue), stats["puts"], stats["acks"], stats["leased"], stats["bytes"]) == (0, 1, 1, 0, 0)


def test_pop_waits_for_an_item(queue):
    popped = in_thread(queue.pop)
    until_waiting(queue)
    queue.put(block(7))
    assert mark_of(popped.result(PATIENCE)) == 7


@one_transport
def test_waiting_consumers_are_served_in_turn(queue, connect, shm):
    popped = []
    for waiting in range(1, 4):
        popped.append(in_thread(connect(shm=shm).queue("q").pop))
        until_waiting(queue, waiting)
    for item in range(3):
        queue.put(item)
    assert [future.result(PATIENCE) for future in popped] == [0, 1, 2]


@pytest.mark.parametrize("timeout", [0, 0.02])
@one_transport
def test_a_pop_that_times_out_says_why_and_takes_no_later_item(queue, timeout):
    assert len(queue) == 0
    with pytest.raises(tb.Timeout, match=r"'q' has 0 of the 1 items.*no put yet"):
        queue.pop(timeout=timeout)
    queue.put(1)
    assert queue.pop(timeout=0) == 1


@one_transport
def test_settings_have_their_defaults(queue):
    defaults = {"max_bytes": None, "on_full": "block", "weights": None, "max_lag": None, "max_deliveries": 5}
    assert queue.settings == {"capacity": 8, **defaults}


@one_transport
def test_an_empty_queue_is_truthy(queue):
    assert (len(queue), bool(queue)) == (0, True)


def test_a_handle_with_the_name_alone_waits_for_the_creator(client, connect, shm):
    attached = connect(shm=shm).queue("late")
    with pytest.raises(tb.Timeout, match="nobody has created queue 'late'"):
        attached.put(block(0), timeout=0.01)
    put = in_thread(attached.put, block(1))
    assert mark_of(client.queue("late", capacity=1).pop()) == 1
    put.result(PATIENCE)


@one_transport
def test_only_the_settings_passed_are_compared_and_a_conflict_shows_both(client):
    client.queue("q", capacity=8, on_full="drop_oldest").put(1)
    assert len(client.queue("q", capacity=8)) == 1
    with pytest.raises(tb.Invalid, match=r"capacity=8.*capacity=9"):
        client.queue("q", capacity=9).put(2)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 1.5}, "capacity"),
        ({"max_bytes": -1}, "max_bytes"),
        ({"capacity": 1, "on_full": "drop"}, "on_full"),
        ({"capacity": 1, "max_deliveries": 0}, "max_deliveries"),
        ({"capacity": 1, "max_lag": 1}, "weights="),
        ({"capacity": 1, "max_lag": -1, "weights": "w"}, "max_lag"),
    ],
)
def test_impossible_settings_are_refused_by_name(connect, settings, named):
    with pytest.raises(tb.Invalid, match=named):
        len(connect().queue("q", **settings))


def test_a_deleted_queue_starts_empty_and_ignores_old_acknowledgements(queue):
    queue.put(block(1))
    with queue.get():
        queue.delete()
        queue.put(block(2))
    assert [mark_of(item) for item in drain(queue)] == [2]


def test_after_finish_puts_are_refused_and_the_queue_drains(client, queue):
    queue.put(block(1))
    client.finish()
    with pytest.raises(tb.Finished):
        queue.put(block(2))
    assert mark_of(queue.pop()) == 1
    with pytest.raises(tb.Finished):
        queue.pop()


def test_finish_ends_the_waits_of_producers_and_consumers(client):
    empty, full = client.queue("empty", capacity=1), client.queue("full", capacity=1)
    full.put(0)
    waits = in_thread(empty.pop), in_thread(full.put, block(1))
    until_waiting(empty)
    until_waiting(full)
    client.finish()
    assert [type(wait.exception(PATIENCE)) for wait in waits] == [tb.Finished] * 2


@one_transport
def test_reset_empties_a_finished_queue_and_its_handle_carries_on(client, queue):
    queue.put(1)
    client.finish()
    client.reset()
    queue.put(2)
    assert drain(queue) == [2]


def test_a_pickled_handle_reaches_the_same_queue(queue):
    pickle.loads(pickle.dumps(queue)).put(block(4))
    assert mark_of(queue.pop()) == 4


def test_the_item_of_a_producer_that_exits_right_after_put_arrives(queue):
    with forked(queue.put, block(5)):
        pass
    assert mark_of(queue.pop()) == 5


def test_many_producers_and_consumers_pass_each_item_once_and_in_each_producers_order(client, queue):
    def produce(producer):
        for step in range(40):
            queue.put((producer, step, block(step, LARGE if step % 4 else 64)))

    def consume():
        seen = []
        with contextlib.suppress(tb.Finished):
            while True:
                with queue.get() as (producer, step, payload):
                    assert mark_of(payload) == step
                    seen.append((producer, step))
        return seen

    with contextlib.ExitStack() as producers:
        for producer in range(3):
            producers.enter_context(forked(produce, producer))
        consumers = [in_thread(consume) for _ in range(3)]
    client.finish()
    logs = [consumer.result(PATIENCE) for consumer in consumers]
    assert sorted(entry for log in logs for entry in log) == [(p, step) for p in range(3) for step in range(40)]
    assert all(sorted(log, key=lambda entry: entry[0]) == sorted(log) for log in logs)


def test_a_restarted_broker_gets_the_queue_back_with_the_settings_that_it_had(connect):
    with tb.serve() as first:
        client = connect(first.address)
        queue = client.queue("q", capacity=2, on_full="drop_oldest")
        queue.put(block(1))
        assert len(client.queue("q", capacity=2)) == 1
        with pytest.raises(tb.Invalid):
            len(client.queue("q", capacity=3))
    with tb.serve(bind=first.address):
        until(lambda: stats_of(queue))
        for mark in range(2, 5):
            queue.put(block(mark))
        assert [mark_of(item) for item in drain(queue)] == [3, 4]
