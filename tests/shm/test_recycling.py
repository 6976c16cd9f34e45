"""Segments are reused without the user's help, and nothing grows under a steady stream."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

import tensorbroker as tb
from tests.shm.helpers import LARGE, block, forked, linux_only, mark_of, pool_of, without_gc
from tests.shm.routes import ROUTES

pytestmark = linux_only
resource = pytest.importorskip("resource")


def through_reserve(client):
    queue = client.queue("q", capacity=2)

    def carry(array):
        with queue.reserve(like=array) as out:
            out[:] = array
        with queue.get() as item:
            return item

    return carry


def through_failures(client):
    queue = client.queue("q", capacity=1)

    def carry(array):
        with contextlib.suppress(KeyError), queue.reserve(like=array):
            raise KeyError
        queue.put(array)
        with contextlib.suppress(tb.Timeout):
            queue.put(array, timeout=0)
        with contextlib.suppress(KeyError), queue.get():
            raise KeyError
        return queue.pop()

    return carry


def through_drops_and_deletes(client):
    queue = client.queue("q", capacity=1, on_full="drop_oldest")

    def carry(array):
        queue.put(array)
        queue.delete()
        queue.put(array)
        queue.put(array)
        return queue.pop()

    return carry


@pytest.mark.parametrize("route", [*ROUTES, through_reserve, through_failures, through_drops_and_deletes])
def test_a_steady_stream_goes_round_a_few_segments(client, route):
    carry, before = route(client), pool_of(client)["created"]
    with without_gc():
        for mark in range(30):
            assert mark_of(carry(block(mark))) == mark
    assert pool_of(client)["created"] - before <= 8


def test_a_steady_stream_creates_no_new_segment(client):
    carry = through_reserve(client)
    warm = [carry(block(0)) for _ in range(8)]
    del warm
    before = pool_of(client)["created"]
    with without_gc():
        for mark in range(100):
            carry(block(mark))
    assert pool_of(client)["created"] == before


def test_items_of_nearly_the_same_size_share_segments(client):
    carry, before = through_reserve(client), pool_of(client)["created"]
    for mark in range(60):
        assert carry(block(mark, LARGE + 400 * mark)).nbytes == LARGE + 400 * mark
    assert pool_of(client)["created"] - before <= 8


def test_a_consumer_that_closes_returns_its_segments(client, connect):
    queue, before = client.queue("q", capacity=1), pool_of(client)["created"]
    for mark in range(20):
        queue.put(block(mark, 3 * LARGE))
        with connect() as consumer:
            consumer.queue("q").pop()
    assert pool_of(client)["created"] - before <= 8


def footprint(pid):
    process = psutil.Process(pid)
    mappings = len(Path(f"/proc/{pid}/maps").read_text().splitlines())
    return process.num_fds(), mappings, process.memory_info().rss


def limit_descriptors(pid=0):
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (256, 256))


def assert_flat(before, after):
    descriptors, mappings, memory = (end - start for start, end in zip(before, after, strict=True))
    assert descriptors <= 1  # a segment's file is open while it is being mapped
    assert mappings <= 48
    assert memory <= 24 << 20


@pytest.mark.parametrize("items", [400, pytest.param(100_000, marks=[pytest.mark.system, pytest.mark.timeout(1200)])])
def test_descriptors_mappings_and_memory_stay_flat_under_a_limit_of_256_descriptors(broker, connect, shm, items):
    queue, warm_up = connect(broker.address, shm=shm).queue("q", capacity=4), 100

    def watch(step, pids):
        limit_descriptors()
        for mark in range(items):
            if mark == warm_up:
                before = list(map(footprint, pids()))
            step(mark)
        for start, end in zip(before, map(footprint, pids()), strict=True):
            assert_flat(start, end)

    def consume(mark):
        assert queue.pop()[-1] == mark

    limit_descriptors(broker.pid)
    with (
        forked(watch, lambda mark: queue.put(block(mark, 256 << 10)), lambda: [os.getpid()]),
        forked(watch, consume, lambda: [os.getpid(), broker.pid]),
    ):
        pass


def test_a_consumer_keeps_more_results_than_it_may_open_descriptors(client):
    def keep():
        limit_descriptors()
        carry = through_reserve(client)
        kept = [carry(block(mark, 256 << 10)) for mark in range(300)]
        assert list(map(mark_of, kept)) == list(range(300))
        assert Path("/proc/self/maps").read_text().count("/tensorbroker-") >= 300

    with forked(keep):
        pass
