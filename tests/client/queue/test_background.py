"""`put(wait=False)`: order, the window, errors, and what such puts survive."""

import itertools
import random

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client.queue.puts import Puts
from tests.client.queue.helpers import (
    MID_SIZED,
    SIZE,
    item,
    number_of,
    put_run,
    take,
    take_all,
    together,
    until_holding,
)
from tests.client.test_interrupts import interrupt_everywhere
from tests.helpers import PATIENCE, in_child, in_thread, run_script, stats_of, until, until_waiting
from tests.proxy import REPLIES, REQUESTS, Proxy
from tests.shm.helpers import CHUNKED, LARGE, linux_only

ROOMY = 1 << 30


@pytest.fixture
def messages(monkeypatch):
    """For each message that background puts are joined into, each run's count and segment."""
    noted, join = [], Puts._join

    def noting(*args):
        call = join(*args)
        noted.append([(run[1], value.segment) for run, value in zip(call.header["runs"], call.values, strict=True)])
        return call

    monkeypatch.setattr(Puts, "_join", noting)
    return noted


def test_neighbours_go_as_one_run_and_are_copied_first(client, messages):
    queue, reused = client.queue("q", max_bytes=ROOMY), item(0)
    with together(queue):
        for n in range(50):
            reused["n"] = reused["data"][:] = n
            queue.put(reused, wait=False)
    queue.flush()
    assert messages == [[(1, None), (49, None)]]
    assert take_all(queue) == list(range(50))


def test_they_arrive_without_a_flush(connect):
    queue, consumer = connect().queue("q", capacity=100), connect().queue("q")
    for n in range(3):
        queue.put(item(n), wait=False)
        assert take(consumer, 1) == [n]


def test_items_of_all_layouts_and_sizes_keep_their_order_waiting_or_not(connect, shm):
    queue, choices = connect(shm=shm).queue("q", max_bytes=ROOMY), random.Random(1)
    sizes = [size for size in choices.choices([4, 8, SIZE, MID_SIZED, LARGE], k=30) for _ in range(3)] + [CHUNKED, 4, 4]
    for n, size in enumerate(sizes):
        if n % 13 == 12:
            with queue.reserve(item(n, size)) as out:
                out["data"][:] = n
        else:
            queue.put(item(n, size) | ({"odd": [1j]} if n % 7 == 0 else {}), wait=choices.random() < 0.2)
    queue.finish()
    items = [each for batch in queue.batches(7, collate="list", timeout=PATIENCE) for each in batch]
    assert [(number_of(each), each["data"].nbytes) for each in items] == list(enumerate(sizes))


def test_each_thread_of_a_producer_keeps_its_order(connect, shm):
    queue = connect(shm=shm).queue("q", capacity=40)

    def produce(first):
        for n in range(first, first + 60):
            queue.put(item(n, 20_000), wait=False)

    producers = [in_thread(produce, first) for first in (0, 100, 200)]
    taken = take(connect(shm=shm).queue("q"), 180)
    assert [producer.result(PATIENCE) for producer in producers] == [None] * 3
    assert sorted(taken, key=lambda n: n // 100) == [*range(60), *range(100, 160), *range(200, 260)]


@linux_only
def test_a_busy_producer_writes_mid_sized_items_into_shared_memory(connect, messages):
    queue, numbers = connect().queue("q", max_bytes=ROOMY), itertools.count()

    def put_some():
        for n in itertools.islice(numbers, 20):
            queue.put(item(n, MID_SIZED), wait=False)
        queue.flush()
        return any(segment for message in messages for _, segment in message)

    until(put_some)
    count = next(numbers)
    mapped, plain = connect().queue("q"), connect(shm=False).queue("q")
    assert [n for index in range(count) for n in take((mapped, plain)[index % 2], 1)] == list(range(count))


@pytest.mark.parametrize("capacity", [1, 5, 64])
def test_the_window_holds_as_many_items_as_the_queue_and_no_more(client, capacity):
    queue = client.queue("q", capacity=capacity)
    for n in range(capacity):
        queue.put(item(n), wait=False)
    queue.flush()
    for n in range(capacity, 2 * capacity):
        queue.put(item(n), wait=False, timeout=0)
    with pytest.raises(tb.Timeout, match="'q' is full"):
        queue.put(item(-1), wait=False, timeout=0)
    assert take(queue, 2 * capacity) == list(range(2 * capacity))
    assert len(queue) == 0


def test_a_flush_that_times_out_withdraws_nothing(client):
    queue = client.queue("q", max_bytes=3 * SIZE)
    put_run(queue, range(8))
    for late in queue.flush, lambda timeout: queue.put(item(-1), timeout=timeout):
        with pytest.raises(tb.Timeout, match="max_bytes"):
            late(timeout=0)
    assert (take(queue, 8), len(queue)) == (list(range(8)), 0)


def test_an_item_over_max_bytes_is_refused_at_once_and_alone(client):
    queue = client.queue("q", max_bytes=8 * SIZE)
    queue.put(item(0), wait=False)
    for size in 9 * SIZE, 9 * SIZE, LARGE:
        with pytest.raises(tb.LimitExceeded, match="max_bytes"):
            queue.put(item(-1, size), wait=False)
    queue.put(item(1), wait=False)
    assert take_all(queue) == [0, 1]


def test_the_neighbours_of_an_item_that_the_broker_refuses_reach_a_waiting_consumer(connect, monkeypatch):
    queue = connect().queue("q", max_bytes=8 * SIZE)
    taken = in_thread(take, connect().queue("q"), 4)
    until_waiting(queue)
    with together(queue):
        monkeypatch.setitem(queue._local().settings, "max_bytes", None)  # The client would otherwise refuse it.
        for n in 0, 1, -1, 2, 3:
            queue.put(item(n, 9 * SIZE if n < 0 else SIZE), wait=False)
    with pytest.raises(tb.LimitExceeded, match="max_bytes"):
        queue.flush()
    assert taken.result(PATIENCE) == [0, 1, 2, 3]
    queue.flush()


@pytest.mark.parametrize("how", ["reset", "delete"])
def test_a_removal_fails_the_pending_puts_once_and_none_reaches_the_next_queue(connect, how):
    queue, other = connect().queue("q", max_bytes=2 * SIZE), connect()
    put_run(queue, range(5))
    put_run(queue, range(5, 9))
    until_holding(queue, 2)
    with pytest.raises(tb.Timeout):
        queue.flush(timeout=0)
    other.reset() if how == "reset" else other.queue("q").delete()
    with pytest.raises(tb.Finished):
        queue.flush()
    queue.put(item(9), wait=False)
    assert take_all(queue) == [9]


def test_closing_the_client_flushes(connect):
    producer = connect()
    put_run(producer.queue("q", max_bytes=2 * SIZE), range(6))
    closed = in_thread(producer.close)
    assert take(connect().queue("q"), 6) == list(range(6))
    closed.result(PATIENCE)


@pytest.mark.system
def test_a_normal_exit_flushes(shared_broker, client, namespace):
    script = """
        import sys, numpy as np, tensorbroker as tb
        queue = tb.connect(sys.argv[1], namespace=sys.argv[2]).queue("q")
        for n in range(300):
            queue.put({"n": n, "data": np.full(8000, n)}, wait=False)
    """
    queue = client.queue("q", capacity=50)
    taken = in_thread(take, queue, 250)
    assert not run_script(script, shared_broker.address, namespace).stderr
    assert taken.result(PATIENCE) + take_all(queue) == list(range(300))


@pytest.mark.parametrize("size", [SIZE, MID_SIZED])
def test_a_forked_child_sends_its_own_puts_as_it_exits_and_none_of_its_parent_s(client, size):
    queue = client.queue("q", max_bytes=ROOMY)

    def put(numbers):
        for n in numbers:
            queue.put(item(n, size), wait=False)

    put(range(20))
    with together(queue):
        queue.put(item(20), wait=False)
        in_child(put, range(100, 120))
    put(range(21, 30))
    assert sorted(take_all(queue), key=lambda n: n // 100) == [*range(30), *range(100, 120)]


def test_a_run_whose_acknowledgement_is_lost_is_applied_once(connect, proxy):
    queue, direct = connect(proxy.address).queue("q", max_bytes=ROOMY), connect().queue("q")
    queue.put(item(0))
    proxy.stall(REPLIES)
    put_run(queue, range(1, 10))
    until_holding(direct, 10)
    proxy.cut()
    proxy.resume()
    queue.put(item(10))
    assert take_all(direct) == list(range(11))


@pytest.mark.parametrize("size", [SIZE, MID_SIZED])
def test_a_run_that_was_admitted_in_part_goes_on_from_there_after_each_reconnection(connect, proxy, size):
    queue = connect(proxy.address, shm=False).queue("q", max_bytes=3 * size)
    direct, taken = connect().queue("q"), []
    put_run(queue, range(10), size)
    for _ in range(3):
        until_holding(direct, 3)
        proxy.cut()
        taken += take(direct, 2)
    assert taken + take(direct, 4) == list(range(10))
    queue.flush(timeout=PATIENCE)
    assert (len(direct), stats_of(direct)["puts"]) == (0, 10)


def test_reconnections_leave_a_busy_producer_s_mid_sized_items_whole(connect, proxy):
    queue = connect(proxy.address).queue("q", capacity=40)
    taken = in_thread(take, connect().queue("q"), 150)
    for n in range(150):
        queue.put(item(n, MID_SIZED), wait=False)
        if n % 50 == 33:
            proxy.cut()
    queue.flush(timeout=PATIENCE)
    assert (taken.result(PATIENCE), stats_of(queue)["puts"]) == (list(range(150)), 150)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("size", [SIZE, MID_SIZED])
def test_a_put_interrupted_anywhere_is_applied_whole_or_not_at_all(client, size):
    queue, numbers = client.queue("q", max_bytes=ROOMY), itertools.count()
    for _ in range(8):
        queue.put(item(next(numbers) * 2, size), wait=False)
    doubtful = item(1, size)
    for _ in interrupt_everywhere(lambda: queue.put(doubtful, wait=False)):
        queue.put(item(next(numbers) * 2, size), wait=False)
    taken = np.array(take_all(queue))
    assert taken[taken != 1].tolist() == list(range(0, 2 * next(numbers), 2))
    assert not (taken[1:] == taken[:-1]).any()


@linux_only
@pytest.mark.system
def test_rows_whose_segment_went_with_the_connection_wait_for_memory_and_cross_the_socket_once(connect):
    def produce():
        for n in range(600):
            queue.put(item(n, MID_SIZED), version=n // 3, wait=False)
        queue.flush()

    with tb.serve(max_memory=24 << 20) as broker, Proxy(broker.address) as proxy:
        queue, direct = connect(proxy.address).queue("q", max_bytes=ROOMY), connect(broker.address).queue("q")
        produced, taken = in_thread(produce), []
        for _ in range(2):
            until(lambda: stats_of(direct).get("waiting") or (produced.done() and produced.result()))
            proxy.cut()
            taken += take(direct, 100)
        rest = in_thread(take, direct, 400)
        produced.result(PATIENCE)
        assert taken + rest.result(PATIENCE) == list(range(600))
        assert proxy.forwarded[REQUESTS] < 2 * 600 * MID_SIZED


@pytest.mark.system
def test_close_waits_for_as_long_as_a_slow_consumer_lets_items_in(connect, monkeypatch):
    producer, queue = connect(timeout=0.1), connect().queue("q", capacity=16)
    connection, flush, taken = producer._connector.connection, type(producer._connector.connection).flush, []
    for number in range(16):
        queue.put(item(number))
    monkeypatch.setattr(Puts, "linger", 10 * PATIENCE)
    producer.store()["k"] = item(0)
    for number in range(16, 21):
        producer.queue("q").put(item(number), wait=False)

    def slowly(writer, deadline):  # Each wait lets one item in, and times out.
        taken.append(number_of(queue.pop()))
        len(queue)
        flush(connection, writer, 0.0 if len(taken) < 5 else None)

    monkeypatch.setattr(connection, "flush", slowly)
    producer.close()
    assert taken + [number_of(queue.pop()) for _ in range(16)] == list(range(21))
