"""A consumer that comes straight back gets several batches in one get, on which its acknowledgements ride."""

import itertools
import math

import pytest

import tensorbroker as tb
from tensorbroker.client.queue import source
from tests.client.queue.helpers import SIZE, item, number_of, numbers_in, put_run, take_all, until_holding
from tests.client.test_interrupts import interrupt_everywhere
from tests.helpers import PATIENCE, in_thread, stats_of, until

ROOMY = 1 << 30


@pytest.fixture(autouse=True)
def splits(monkeypatch):
    """Every consumer is hasty from its first batch, however slow the machine. This lists each get's batches."""
    counts, split = [], source.ItemSource.split
    monkeypatch.setattr(source, "_HASTY", math.inf)
    monkeypatch.setattr(source, "_HABIT", 1)
    monkeypatch.setattr(source.ItemSource, "split", lambda *args: counts.append(len(parts := split(*args))) or parts)
    return counts


@pytest.fixture
def queue(client):
    return client.queue("q", max_bytes=ROOMY)


def test_batches_come_several_at_a_time_in_order_up_to_a_short_last_one(queue, splits):
    put_run(queue, range(15))
    queue.finish()
    assert list(map(numbers_in, queue.batches(2))) == [list(range(n, min(n + 2, 15))) for n in range(0, 15, 2)]
    assert (splits, len(queue), stats_of(queue)["redeliveries"]) == ([3, 3, 1, 1], 0, 0)


def test_acknowledgements_arrive_when_the_consumer_stops_asking(connect, queue):
    put_run(queue, range(20))
    queue.flush()
    batches = connect().queue("q").batches(2, timeout=PATIENCE)
    for asked in range(6):
        next(batches)
        until_holding(queue, 20 - 2 * asked)


def test_a_queue_with_room_for_one_batch_keeps_flowing(connect):
    put_run(producer := connect().queue("q", max_bytes=2 * SIZE), range(40))
    finished = in_thread(producer.finish)
    assert [n for batch in connect().queue("q").batches(2, timeout=PATIENCE) for n in numbers_in(batch)] == [*range(40)]
    finished.result(PATIENCE)


@pytest.mark.parametrize(("how", "first_left", "again"), [("iterator", 10, 0), ("error", 8, 2), ("client", 8, 2)])
def test_closing_acknowledges_what_was_consumed_and_returns_the_rest(connect, queue, how, first_left, again):
    put_run(queue, range(16))
    queue.flush()
    consumer = connect()
    batches = consumer.queue("q").batches(2, timeout=PATIENCE)
    for _ in range(5):
        next(batches)
    {"iterator": batches.close, "error": lambda: batches.__exit__(KeyError), "client": consumer.close}[how]()
    assert (take_all(queue), stats_of(queue)["redeliveries"]) == (list(range(first_left, 16)), again)


def test_a_timeout_loses_neither_an_acknowledgement_nor_an_item(queue):
    def attempt():
        try:
            return numbers_in(next(batches))
        except tb.Timeout:
            return None

    put_run(queue, range(3))
    batches = queue.batches(2, timeout=0.01)
    assert [until(attempt), attempt(), attempt()] == [[0, 1], None, None]
    until_holding(queue, 1)
    put_run(queue, range(3, 8))
    assert [until(attempt) for _ in range(3)] == [[2, 3], [4, 5], [6, 7]]


def test_batches_that_were_fetched_before_a_reset_are_not_handed_over(client, queue):
    put_run(queue, range(6))
    batches = queue.batches(2, timeout=PATIENCE)
    next(batches)
    client.reset()
    put_run(queue, range(10, 12))
    assert numbers_in(next(batches)) == [10, 11]


def test_batches_that_have_grown_too_old_are_not_handed_over(client):
    queue = client.queue("q", max_bytes=ROOMY, weights="policy", max_lag=0)
    put_run(queue, range(4), version=1)
    put_run(queue, range(4, 8), version=2)
    batches = queue.batches(2, timeout=PATIENCE)
    next(batches)
    client.weights("policy").publish(item(0), version=2)
    assert [numbers_in(next(batches)) for _ in range(2)] == [[4, 5], [6, 7]]


def test_reconnections_lose_no_batch_and_repeat_none(connect, proxy, queue):
    put_run(queue, range(24))
    queue.finish()
    taken = []
    for batch in connect(proxy.address).queue("q").batches(2, timeout=PATIENCE):
        taken += numbers_in(batch)
        if len(taken) in (6, 14):
            proxy.cut()
    assert taken == list(range(24))
    until_holding(queue, 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_interrupt_anywhere_in_next_loses_no_batch_and_repeats_none(queue, prefetch):
    numbers, seen = itertools.count(), []

    def take():
        seen.extend(batches.__next__())  # The builtin `next` would add a point of its own, after the batch has come.

    def refill():
        """Leaves the consumer at the end of a get's batches, so that the next call makes a new one."""
        while len(seen) % (prefetch + 1):
            take()
        for _ in range(prefetch + 1):
            queue.put(item(next(numbers)), wait=False)
        queue.flush()

    with queue.batches(1, prefetch=prefetch, collate="list", timeout=PATIENCE) as batches:
        refill()
        for _ in interrupt_everywhere(take):
            refill()
        count = next(numbers)
        while len(seen) < count:
            take()
    assert (list(map(number_of, seen)), len(queue)) == (list(range(count)), 0)


def test_an_acknowledgement_that_an_interrupt_held_back_goes_with_the_next_call(client, monkeypatch):
    queue, connection = client.queue("q", max_bytes=SIZE), client._connector.connection
    put_run(queue, range(2))
    batches = queue.batches(1, prefetch=0, timeout=PATIENCE)
    next(batches)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(connection, "post_soon", lambda _: None)  # This is as if `retract` had taken it back.
        patch.setattr(connection, "retract", interrupt)
        next(batches)
    monkeypatch.setattr(source, "_HASTY", 0)
    assert numbers_in(next(batches)) == [1]
