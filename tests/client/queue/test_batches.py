"""`queue.batches`: whole batches, prefetch, and when they are acknowledged."""

import contextlib
import threading

import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, client_on_each_transport, in_child, in_thread, stats_of, until, until_waiting
from tests.proxy import REPLIES
from tests.shm.helpers import LARGE, block, drain, mark_of, one_transport

client = client_on_each_transport


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=16)


@pytest.fixture(params=["stack", "list"])
def collate(request):
    """Stacking runs on a thread of the iterator's, and listing on the caller's."""
    return request.param


def fill(queue, count, start=0):
    for mark in range(start, start + count):
        queue.put(block(mark))


def marks(batch):
    return [mark_of(item) for item in batch]


@pytest.mark.parametrize("prefetch", [0, 2, 10])
def test_batches_come_in_order_and_the_last_after_finish_is_short(client, queue, collate, prefetch):
    fill(queue, 8)
    client.finish()
    assert list(map(marks, queue.batches(3, prefetch=prefetch, collate=collate))) == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert len(queue) == 0


def test_finish_hands_a_waiting_consumer_what_is_left(client, queue, collate):
    fill(queue, 2)
    everything = in_thread(list, queue.batches(3, prefetch=0, collate=collate))
    until_waiting(queue)
    assert stats_of(queue)["leased"] == 0
    client.finish()
    assert list(map(marks, everything.result(PATIENCE))) == [[0, 1]]


def test_after_finish_an_iterator_does_not_wait_for_the_leases_of_others(client, queue, connect, shm):
    fill(queue, 2)
    with connect(shm=shm).queue("q").get():
        client.finish()
        assert list(map(marks, queue.batches(2))) == [[1]]


def test_a_batch_is_acknowledged_when_the_next_is_asked_for(queue, collate):
    fill(queue, 6)
    with queue.batches(2, collate=collate) as batches:
        next(batches)
        assert len(queue) == 6
        next(batches)
        assert len(queue) == 4


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@one_transport
def test_prefetch_leases_that_many_batches_beyond_the_one_in_hand(queue, collate, prefetch):
    fill(queue, 12)
    with queue.batches(2, prefetch=prefetch, collate=collate) as batches:
        next(batches)
        assert stats_of(queue)["leased"] == 2 * (1 + prefetch)


def test_closing_acknowledges_the_batch_in_hand_and_returns_the_prefetched_uncounted(client, collate):
    queue = client.queue("q", capacity=16, max_deliveries=1)
    fill(queue, 8)
    batches = queue.batches(2, collate=collate)
    assert marks(next(batches)) == [0, 1]
    assert stats_of(queue)["leased"] == 6
    batches.close()
    assert marks(drain(queue)) == [2, 3, 4, 5, 6, 7]
    assert next(batches, None) is None


def test_closing_the_client_under_an_iterator_returns_the_batch_in_hand(queue, connect, shm):
    fill(queue, 4)
    with connect(shm=shm) as consumer:
        batches = consumer.queue("q").batches(2)
        next(batches)
    assert sorted(marks(drain(queue))) == [0, 1, 2, 3]
    with pytest.raises(tb.Error, match="closed"):
        next(batches)


def test_leaving_a_loop_closes_its_iterator(queue, collate):
    fill(queue, 8)
    threads = set(threading.enumerate())
    for _ in queue.batches(2, collate=collate):
        break
    assert sorted(marks(drain(queue))) == [2, 3, 4, 5, 6, 7]
    until(lambda: set(threading.enumerate()) <= threads)


@one_transport
def test_one_batch_from_each_of_many_iterators_keeps_the_order(client, collate):
    queue = client.queue("q", capacity=40)
    fill(queue, 40)
    taken = []
    for _ in range(20):
        with queue.batches(2, prefetch=3, collate=collate) as batches:
            taken += marks(next(batches))
    assert taken == list(range(40))


def test_a_consumer_that_leaves_its_loop_and_closes_uses_up_no_delivery_of_the_prefetched(client, connect, shm):
    queue = client.queue("q", capacity=16, max_deliveries=1)
    fill(queue, 12)
    for _ in range(4):
        with connect(shm=shm) as consumer:
            for _ in consumer.queue("q").batches(1, prefetch=4, collate="list"):
                break
    assert (len(queue), stats_of(queue)["dropped"]["max_deliveries"]) == (8, 0)


@one_transport
def test_closing_from_another_thread_ends_a_wait(queue, collate):
    batches = queue.batches(2, prefetch=0, collate=collate)
    waiting = in_thread(next, batches, "stopped")
    until_waiting(queue)
    batches.close()
    assert waiting.result(PATIENCE) == "stopped"


def test_an_iterator_carries_on_after_a_timeout(queue, collate):
    fill(queue, 1)
    with queue.batches(2, collate=collate, timeout=0.01) as batches:
        with pytest.raises(tb.Timeout, match="has 1 of the 2 items"):
            next(batches)
        fill(queue, 1, start=1)
        assert marks(next(batches)) == [0, 1]


def test_an_iterator_works_in_a_child_that_inherited_it(queue, collate):
    fill(queue, 4)
    with queue.batches(2, prefetch=0, collate=collate) as batches:
        assert marks(next(batches)) == [0, 1]
        assert in_child(lambda: marks(next(batches))) == [2, 3]


def test_a_consumer_with_no_batch_goes_before_one_that_prefetches(queue, connect, shm):
    fill(queue, 2)
    with queue.batches(2, prefetch=2) as busy, connect(shm=shm).queue("q").batches(2, prefetch=0) as idle:
        next(busy)
        until_waiting(queue, 2)
        batch = in_thread(next, idle)
        until_waiting(queue, 3)
        fill(queue, 2, start=2)
        assert marks(batch.result(PATIENCE)) == [2, 3]


@pytest.mark.parametrize("bound", [{"capacity": 4}, {"capacity": 6}, {"max_bytes": 6 * LARGE}], ids=str)
def test_two_consumers_never_each_hold_half_a_batch(client, connect, shm, bound):
    queue = client.queue("q", **bound)
    consumers = [in_thread(list, map(marks, connect(shm=shm).queue("q").batches(4))) for _ in range(2)]
    fill(queue, 60)
    client.finish()
    batches = sorted(batch for consumer in consumers for batch in consumer.result(PATIENCE))
    assert batches == [list(range(start, start + 4)) for start in range(0, 60, 4)]


@one_transport
def test_a_batch_larger_than_capacity_is_refused_with_the_reason(queue, collate):
    with pytest.raises(tb.Invalid, match=r"batch of 17 can never fill.*capacity 16"):
        next(queue.batches(17, collate=collate))


@pytest.mark.parametrize("on_full", ["block", "drop_oldest"])
def test_a_batch_larger_than_max_bytes_is_refused_once_the_queue_is_full(client, on_full):
    queue = client.queue("q", max_bytes=2 * LARGE, on_full=on_full)
    fill(queue, 2)
    in_thread(queue.put, block(2))
    with pytest.raises(tb.Invalid, match=r"batch of 3 can never fill.*max_bytes"):
        next(queue.batches(3))


def test_a_large_put_that_gave_up_does_not_condemn_batches_of_small_items(client):
    queue = client.queue("q", max_bytes=4 * LARGE)
    fill(queue, 1)
    with pytest.raises(tb.Timeout):
        queue.put(block(9, 4 * LARGE), timeout=0)
    with queue.batches(3, timeout=0) as batches:
        with contextlib.suppress(tb.Timeout):
            next(batches)
        fill(queue, 2, start=1)
        assert marks(next(batches)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({"batch_size": 0}, "batch size"), ({"prefetch": -1}, "prefetch"), ({"collate": "cat"}, "collate")],
)
@one_transport
def test_bad_arguments_are_refused_before_the_first_batch(queue, arguments, named):
    with pytest.raises(tb.Invalid, match=named):
        queue.batches(**{"batch_size": 1, **arguments})


def test_an_iterator_misses_no_batch_after_its_client_fell_behind_on_large_replies(connect, proxy):
    other, behind = connect(), connect(proxy.address)
    queue, store = other.queue("q", capacity=8), other.store()
    store["large"] = block(0, 64 << 20)
    fill(queue, 2)
    batches = behind.queue("q").batches(1, prefetch=2)
    next(batches)
    until_waiting(queue)
    popped = in_thread(queue.pop)  # stands in line between two requests of the iterator
    until_waiting(queue, 2)
    next(batches)
    until_waiting(queue, 3)

    proxy.stall(REPLIES)
    read = in_thread(behind.store().get, "large")
    until(lambda: stats_of(store)["reads"])
    assert len(queue) == 1
    proxy.resume()
    read.result(PATIENCE)
    behind.stats()

    fill(queue, 2, start=2)
    other.finish()
    assert [mark_of(popped.result(PATIENCE)), *map(mark_of, batches)] == [2, 3]
