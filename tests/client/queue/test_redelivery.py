"""Leases: an item is delivered until it is acknowledged, or dropped and counted."""

import contextlib
import ctypes
import os
import signal

import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, client_on_each_transport, in_thread, stats_of, until, until_waiting
from tests.shm.helpers import block, die, drain, forked, linux_only, mark_of, one_transport, run_until_killed

client = client_on_each_transport


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=8)


def fail_once(queue, error=KeyError):
    with pytest.raises(error), queue.get(timeout=0) as item:
        item[:] = -1
        raise error


def scribble_and_die(queue):
    with queue.get() as item:
        item[:] = -1
        die()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
def test_an_exception_in_the_block_returns_the_item_unchanged_to_the_front(queue, error):
    queue.put(block(0))
    queue.put(block(1))
    fail_once(queue, error)
    assert [mark_of(item) for item in drain(queue)] == [0, 1]
    assert stats_of(queue)["redeliveries"] == 1


def test_a_returned_item_goes_to_a_consumer_that_waits(queue, connect, shm):
    queue.put(block(1))
    with contextlib.suppress(KeyError), queue.get():
        popped = in_thread(connect(shm=shm).queue("q").pop)
        until_waiting(queue)
        raise KeyError
    assert mark_of(popped.result(PATIENCE)) == 1


@pytest.mark.parametrize(("passed", "deliveries"), [(None, 5), (1, 1), (2, 2)])
def test_an_item_that_always_fails_is_dropped_after_max_deliveries(client, passed, deliveries):
    queue = client.queue("q", capacity=2, max_deliveries=passed)
    queue.put(block(0))
    queue.put(block(1))
    for _ in range(deliveries):
        fail_once(queue)
    assert [mark_of(item) for item in drain(queue)] == [1]
    assert stats_of(queue)["dropped"] == {"full": 0, "stale": 0, "max_deliveries": 1}


def test_closing_a_client_returns_what_it_holds(queue, connect, shm):
    queue.put(block(1))
    consumer = connect(shm=shm)
    with consumer.queue("q").get():
        consumer.close()
    assert mark_of(queue.pop()) == 1


def test_a_killed_consumers_item_goes_to_another_unchanged(queue):
    queue.put(block(1))
    run_until_killed(scribble_and_die, queue)
    assert mark_of(queue.pop()) == 1


def test_an_item_that_kills_every_consumer_is_dropped_and_counted(client):
    queue = client.queue("q", capacity=1, max_deliveries=2)
    queue.put(block(1))
    for _ in range(2):
        run_until_killed(scribble_and_die, queue)
    queue.put(block(2))
    assert mark_of(queue.pop()) == 2
    assert stats_of(queue)["dropped"]["max_deliveries"] == 1


@one_transport
def test_a_consumer_killed_with_batches_returns_the_one_in_hand_and_those_prefetched(queue):
    def consume():
        batches = queue.batches(2, prefetch=2)
        next(batches)
        next(batches)
        until(lambda: stats_of(queue)["leased"] == 6)
        die()

    for mark in range(8):
        queue.put(block(mark))
    run_until_killed(consume)
    assert [mark_of(item) for item in drain(queue)] == [2, 3, 4, 5, 6, 7]


def test_a_child_forked_in_the_block_neither_acknowledges_nor_returns_the_item(queue):
    queue.put(block(1))
    lease = queue.get()
    lease.__enter__()
    with forked(lease.__exit__, None, None, None):
        pass
    assert (len(queue), stats_of(queue)["leased"]) == (1, 1)
    lease.__exit__(None, None, None)
    assert len(queue) == 0


def test_an_acknowledgement_after_a_broken_connection_still_counts(connect, proxy, shm):
    queue = connect(proxy.address, shm=shm).queue("q", capacity=2)
    queue.put(block(1))
    with queue.get() as item:
        proxy.cut()
    assert (mark_of(item), len(queue)) == (1, 0)


def test_a_frozen_consumer_loses_its_lease_and_keeps_its_data(connect, shm):
    def consume():
        with queue.get() as item:
            os.kill(os.getpid(), signal.SIGSTOP)
            assert mark_of(item) == 1

    with tb.serve(lease=0.5) as broker:
        queue = connect(broker.address, shm=shm).queue("q", capacity=1, max_deliveries=1000)
        queue.put(block(1))
        with forked(consume) as consumer:
            os.waitid(os.P_PID, consumer.pid, os.WSTOPPED)
            assert mark_of(queue.pop()) == 1
            for mark in range(2, 10):
                queue.put(block(mark))
                queue.pop()
            os.kill(consumer.pid, signal.SIGCONT)


def hold_leases(connect, work, **options):
    """Does some work on both transports' batches, and returns how many leases were lost meanwhile."""
    with tb.serve(**options) as broker:
        clients = [connect(broker.address, shm=shm) for shm in (True, False)]
        queues = [client.queue(f"q{index}", capacity=1, max_deliveries=1) for index, client in enumerate(clients)]
        with contextlib.ExitStack() as stack:
            for queue in queues:
                queue.put(block(1))
                next(stack.enter_context(queue.batches(1)))
            work(connect(broker.address))
        return sum(stats_of(queue)["dropped"]["max_deliveries"] for queue in queues)


@pytest.mark.parametrize(("lease", "seconds"), [(2, 3), pytest.param(30, 130, marks=pytest.mark.system)])
@pytest.mark.timeout(300)
def test_training_on_a_batch_for_longer_than_a_lease_loses_none(connect, lease, seconds):
    def train(observer):
        end = observer.stats()["broker"]["uptime"] + seconds
        until(lambda: observer.stats()["broker"]["uptime"] > end, timeout=seconds + PATIENCE)

    assert hold_leases(connect, train, lease=lease) == 0


@linux_only
@pytest.mark.parametrize(("lease", "seconds"), [(4, 1), pytest.param(30, 10, marks=pytest.mark.system)])
def test_a_consumer_that_holds_the_gil_loses_no_lease(connect, lease, seconds):
    sleep_with_the_gil = ctypes.PyDLL(None).sleep
    assert hold_leases(connect, lambda _: sleep_with_the_gil(seconds), lease=lease) == 0


@linux_only
def test_an_item_that_kills_its_consumers_spares_those_that_they_prefetched(brisk_broker, connect, shm):
    queue = connect(brisk_broker.address, shm=shm).queue("q", capacity=8, max_deliveries=2)
    for item in "poison", "good", "better", "best":
        queue.put(item)

    def consume():
        for _ in queue.batches(1, collate="list"):
            until(lambda: stats_of(queue)["leased"] == 3)
            die()

    for _ in range(2):
        run_until_killed(consume)
        until(lambda: stats_of(queue)["leased"] == 0)
    assert drain(queue) == ["good", "better", "best"]


def test_an_exception_in_an_iterators_block_returns_the_batch_in_hand(queue):
    queue.put(1)
    with pytest.raises(KeyError), queue.batches(1) as batches:
        raise KeyError(next(batches))
    assert drain(queue) == [1]
