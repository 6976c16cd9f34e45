"""`batches(max_wait=...)`: a consumer that waits gets a short batch, and one that is busy gets whole ones."""

import pytest

import tensorbroker as tb
from tests.client.queue.helpers import SIZE, item, numbers_in, put_run, take_all, until_holding
from tests.helpers import PATIENCE, in_thread, stats_of, until, until_waiting

ROOMY, FOR_EVER = 1 << 30, 1e6


def test_a_waiting_consumer_gets_a_short_batch_once_its_items_are_old_enough(connect):
    queue = connect().queue("q", max_bytes=ROOMY)
    with connect().queue("q").batches(8, max_wait=0.02, timeout=PATIENCE) as batches:
        waited = in_thread(next, batches)
        until_waiting(queue, 2)
        put_run(queue, range(3))
        assert numbers_in(waited.result(PATIENCE)) == [0, 1, 2]


def test_young_items_wait_for_a_whole_batch_or_for_the_end(client):
    queue = client.queue("q", max_bytes=ROOMY)
    put_run(queue, range(3))
    batches = queue.batches(4, max_wait=FOR_EVER, timeout=0.01)
    with pytest.raises(tb.Timeout):
        next(batches)
    put_run(queue, range(3, 10))
    queue.finish()
    assert [numbers_in(patiently(batches)) for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def patiently(batches):
    def attempt():
        try:
            return next(batches)
        except tb.Timeout:
            return None

    return until(attempt)


def test_a_busy_consumer_is_granted_only_whole_batches(client):
    queue = client.queue("q", max_bytes=ROOMY)
    queue.put(item(0))
    with queue.batches(4, max_wait=0, timeout=PATIENCE) as batches:
        assert numbers_in(next(batches)) == [0]
        until_waiting(queue, 2)
        for n in range(1, 7):
            queue.put(item(n))
        assert stats_of(queue)["leased"] == 5
        assert [numbers_in(next(batches)) for _ in range(2)] == [[1, 2, 3, 4], [5, 6]]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_after_its_timeout_a_consumer_is_granted_no_short_batch_and_keeps_its_order(client, prefetch):
    queue = client.queue("q", max_bytes=ROOMY)
    batches = queue.batches(2, prefetch=prefetch, max_wait=0, timeout=0.01)
    with pytest.raises(tb.Timeout):
        next(batches)
    queue.put(item(0))
    assert stats_of(queue)["leased"] == 0
    for n in range(1, 7):
        queue.put(item(n))
    assert stats_of(queue)["leased"] == 2 * max(prefetch, 1)
    assert [numbers_in(patiently(batches)) for _ in range(4)] == [[0, 1], [2, 3], [4, 5], [6]]


def test_a_run_that_waited_for_room_goes_to_the_batch_that_is_waited_for(connect):
    queue, consumer = connect().queue("q", max_bytes=4 * SIZE), connect().queue("q")
    put_run(queue, range(12))
    until_holding(queue, 4)
    with connect().queue("q").batches(4, prefetch=0, timeout=PATIENCE) as holder:
        next(holder)
        batches = consumer.batches(2, prefetch=3, max_wait=FOR_EVER, timeout=PATIENCE)
        waited = in_thread(next, batches)
        until_waiting(consumer, 4)
        len(consumer)
    taken = [waited.result(PATIENCE), *(next(batches) for _ in range(3))]
    assert list(map(numbers_in, taken)) == [[4, 5], [6, 7], [8, 9], [10, 11]]


def test_a_batch_may_be_larger_than_the_queue(client):
    queue = client.queue("q", capacity=3)
    for n in range(3):
        queue.put(item(n))
    with queue.batches(100, max_wait=0.001, timeout=PATIENCE) as batches:
        assert numbers_in(next(batches)) == [0, 1, 2]


def test_a_short_batch_goes_to_the_consumer_that_waits(connect):
    queue = connect().queue("q", max_bytes=ROOMY)
    busy, idle = (connect().queue("q").batches(4, max_wait=0, timeout=PATIENCE) for _ in range(2))
    queue.put(item(0))
    next(busy)
    for n in range(1, 4):
        waited = in_thread(next, idle)
        queue.put(item(n))
        assert numbers_in(waited.result(PATIENCE)) == [n]


@pytest.mark.parametrize("capacity", [pytest.param(5, marks=pytest.mark.system), 64])
def test_several_consumers_get_each_item_once_and_each_in_order(connect, capacity):
    queue = connect().queue("q", capacity=capacity)

    def consume(batches):
        return [n for batch in batches for n in numbers_in(batch)]

    options = (2, 0), (2, 0), (3, 0.001)
    iterators = [connect().queue("q").batches(size, max_wait=wait, timeout=PATIENCE) for size, wait in options]
    consumers = [in_thread(consume, batches) for batches in iterators]
    for n in range(300):
        queue.put(item(n), wait=n % 17 == 0)
    queue.finish()
    shares = [consumer.result(PATIENCE) for consumer in consumers]
    assert shares == list(map(sorted, shares))
    assert sorted(n for share in shares for n in share) == list(range(300))


def test_a_consumer_is_still_waiting_after_a_reconnection(connect, proxy):
    queue = connect().queue("q", max_bytes=ROOMY)
    with connect(proxy.address).queue("q").batches(4, max_wait=0, timeout=PATIENCE) as batches:
        waited = in_thread(next, batches)
        until_waiting(queue, 2)
        proxy.cut()
        queue.put(item(0))
        assert numbers_in(waited.result(PATIENCE)) == [0]
    assert take_all(queue) == []


@pytest.mark.parametrize("max_wait", [-1, "1", float("nan")])
def test_max_wait_must_be_a_time(client, max_wait):
    with pytest.raises(tb.Invalid, match="max_wait"):
        client.queue("q", capacity=1).batches(1, max_wait=max_wait)
