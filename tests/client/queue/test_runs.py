"""Items that arrived as one run are still admitted, dropped, delivered and acknowledged one by one."""

import contextlib
import itertools

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client.queue import puts
from tests.client.queue.helpers import MID_SIZED, SIZE, item, number_of, numbers_in, put_run, take, take_all
from tests.helpers import PATIENCE, stats_of, until
from tests.shm.helpers import is_mapped, linux_only, pool_of

ROOMY = 1 << 30


def fail(queue):
    with contextlib.suppress(KeyError), queue.get(timeout=PATIENCE) as got:
        n, got["data"][:] = number_of(got), -1
        raise KeyError
    return n


@pytest.mark.parametrize("limit", [{"capacity": 12}, {"max_bytes": 12 * SIZE}], ids=str)
def test_drop_oldest_drops_only_as_many_items_as_it_must(client, limit):
    queue = client.queue("q", on_full="drop_oldest", **limit)
    for numbers in range(11), range(11, 14), range(14, 15):
        put_run(queue, numbers)
        queue.flush()
    assert (take_all(queue), stats_of(queue)["dropped"]["full"]) == (list(range(3, 15)), 3)


def test_drop_oldest_keeps_the_end_of_a_run_that_is_longer_than_the_queue_and_spares_a_held_item(client):
    queue = client.queue("q", on_full="drop_oldest", max_bytes=4 * SIZE)
    put_run(queue, range(3))
    with contextlib.suppress(KeyError), queue.get():
        put_run(queue, range(3, 20))
        queue.flush()
        raise KeyError
    assert (take_all(queue), stats_of(queue)["dropped"]["full"]) == ([0, 17, 18, 19], 16)


def test_max_lag_drops_the_rest_of_a_run_and_the_part_that_waits_for_room(connect):
    queue = connect().queue("q", max_bytes=6 * SIZE, weights="policy", max_lag=1)
    put_run(queue, range(2), version=2)
    put_run(queue, range(2, 12), version=1)
    put_run(queue, range(12, 14), version=3)
    with queue.get() as first, queue.get() as second, queue.get() as third:
        connect().weights("policy").publish(np.zeros(1), version=3)
        queue.flush(timeout=PATIENCE)
    assert [*map(number_of, (first, second, third)), *take_all(queue)] == [0, 1, 2, 12, 13]
    assert stats_of(queue)["dropped"]["stale"] == 9


def test_max_deliveries_counts_for_each_item(client):
    queue = client.queue("q", max_bytes=ROOMY, max_deliveries=2)
    put_run(queue, range(6))
    with contextlib.suppress(KeyError), queue.batches(3, timeout=PATIENCE) as batches:
        next(batches)
        raise KeyError
    assert [fail(queue), *take(queue, 1), fail(queue), fail(queue), *take_all(queue)] == [0, 1, 2, 3, 3, 4, 5]
    assert stats_of(queue)["dropped"]["max_deliveries"] == 2


def test_only_the_item_that_failed_comes_again_and_unchanged(client):
    queue = client.queue("q", max_bytes=ROOMY)
    put_run(queue, range(6))
    with queue.get():
        assert fail(queue) == 1
    assert (take_all(queue), stats_of(queue)["redeliveries"]) == ([1, 2, 3, 4, 5], 1)


def test_what_a_closed_client_held_of_a_run_goes_to_others_in_order(connect):
    queue, leaver = connect().queue("q", max_bytes=ROOMY), connect()
    put_run(queue, range(12))
    batches = leaver.queue("q").batches(2, timeout=PATIENCE)
    assert [numbers_in(next(batches)) for _ in range(2)] == [[0, 1], [2, 3]]
    leaver.close()
    assert take_all(queue) == list(range(2, 12))


def test_a_batch_is_stacked_from_runs_and_from_items_that_have_no_form(connect, shm):
    consumer = connect(shm=shm).queue("q", max_bytes=ROOMY)
    for start in range(0, 12, 4):
        producer = connect(shm=shm).queue("q")
        producer.put(item(start, MID_SIZED))
        put_run(producer, range(start + 1, start + 4), MID_SIZED)
        producer.flush()
    consumer.finish()
    assert list(map(numbers_in, consumer.batches(5))) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11]]


@linux_only
def test_a_client_that_reads_from_the_segment_that_it_is_filling_goes_on_filling_it(client, monkeypatch):
    monkeypatch.setattr(puts, "_PAUSE", 10 * PATIENCE)
    queue, seen = client.queue("q", max_bytes=ROOMY), []
    state, numbers = queue._local().puts, itertools.count()

    def borrow_segment():  # Only a producer whose earlier puts are still under way borrows one.
        for n in itertools.islice(numbers, 20):
            queue.put(item(n, MID_SIZED), wait=False)
            if state._segment:
                break
        return state._segment

    until(borrow_segment)
    with queue.batches(1, timeout=PATIENCE) as batches:
        for _ in range(6):  # The batch after each one is granted ahead, as a shorter view of the same segment.
            queue.put(item(next(numbers), MID_SIZED), wait=False)
            queue.put(item(last := next(numbers), MID_SIZED), wait=False)
            queue.flush()
            while len(seen) < last:
                seen += numbers_in(next(batches))
    assert seen + take_all(queue) == list(range(last + 1))


def _pinned(array):
    """The bytes of the buffer that an array keeps alive."""
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return memoryview(array).nbytes


@pytest.mark.parametrize("size", [SIZE, MID_SIZED])
def test_an_item_that_a_consumer_keeps_pins_no_other(connect, shm, size):
    queue = connect(shm=shm).queue("q", max_bytes=ROOMY)
    for n in range(30):
        queue.put(item(n, size), wait=False)
    take(queue, 1)
    with queue.batches(29, collate="list", timeout=PATIENCE) as batches:
        assert max(_pinned(each["data"]) for each in next(batches)) < 2 * size


@linux_only
@pytest.mark.system
def test_items_that_stay_in_the_broker_do_not_keep_their_segments(connect):
    """The broker allows a sixteenth of its memory as waste, and counts a quarter of what segments waste."""
    with tb.serve(max_memory=64 << 20) as broker, contextlib.ExitStack() as held:
        client = connect(broker.address)
        queue, plain = client.queue("q", max_bytes=ROOMY), connect(broker.address, shm=False).queue("q")
        kept = []
        for start in range(0, 3000, 100):
            for n in range(start, start + 100):
                queue.put(item(n, MID_SIZED), wait=False)
            for _ in range(2):
                take(plain, 49)
                kept.append(held.enter_context(plain.get(timeout=PATIENCE)))
        assert pool_of(client)["created"] > 0
        until(lambda: pool_of(client)["bytes"] < 64 << 20)
        assert [number_of(each) for each in kept] == list(range(49, 3000, 50))
        assert not any(is_mapped(each["data"]) for each in kept)
        held.close()
