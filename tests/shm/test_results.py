"""A result stays valid while anyone holds it, or any view of it."""

import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, posix_only
from tests.shm.helpers import block, forked, mark_of
from tests.shm.routes import ROUTES, through_pop

VIEWS = [
    lambda array: array,
    lambda array: array[1000:1010],
    lambda array: torch.from_numpy(array).view(-1, 4)[5:7],
    lambda array: memoryview(array[::7]),
]


routes = pytest.mark.parametrize("route", ROUTES)


@pytest.mark.parametrize(
    ("route", "count"),
    [(route, 200 if route is through_pop else 20) for route in ROUTES]
    + [pytest.param(route, 1000, marks=pytest.mark.system) for route in ROUTES],
)
def test_results_and_views_that_are_kept_never_change_while_more_pass(connect, shm, route, count):
    carry, kept = route(connect(shm=shm)), {}
    for mark in range(count):
        result = carry(block(mark, 256 << 10))
        if mark % 5 < len(VIEWS):
            kept[mark] = VIEWS[mark % 5](result)
    assert [mark_of(view) for view in kept.values()] == list(kept)


def test_keeping_more_results_than_the_brokers_memory_blocks_nothing(connect, shm):
    with tb.serve(max_memory="4MB") as broker:
        carry = through_pop(connect(broker.address, shm=shm))
        kept = [carry(block(mark)) for mark in range(30)]
    assert list(map(mark_of, kept)) == list(range(30))


def test_results_kept_past_close_are_not_recycled_for_other_clients(connect, shm):
    with connect(shm=shm) as client:
        kept = [route(client)(block(1)) for route in ROUTES]
    other = connect(shm=shm)
    other.reset()
    carry = through_pop(other)
    assert [mark_of(result) for result in [carry(block(2)) for _ in range(30)]] == [2] * 30
    assert list(map(mark_of, kept)) == [1] * len(ROUTES)


@pytest.mark.parametrize("end", ["SIGTERM", pytest.param("SIGKILL", marks=posix_only)], ids=["stopped", "killed"])
def test_results_can_be_read_and_written_after_the_broker_has_gone(connect, monkeypatch, tmp_path, end):
    monkeypatch.setenv("TENSORBROKER_SHM_DIR", str(tmp_path))
    with tb.serve() as broker:
        clients = [connect(broker.address, shm=shm, namespace=str(shm)) for shm in (True, False)]
        kept = [route(client)(block(1)) for client in clients for route in ROUTES]
        os.kill(broker.pid, getattr(signal, end))
    for client in clients:
        client.close(timeout=0)
    for result in kept:
        result += 1
    assert list(map(mark_of, kept)) == [2] * len(kept)


@routes
def test_a_child_forked_during_a_lease_keeps_its_data_after_the_parent_lets_go(connect, shm, route):
    carry, passed = route(connect(shm=shm)), multiprocessing.get_context("fork").Event()
    held = [carry(block(1))]

    def check():
        assert passed.wait(PATIENCE)
        assert mark_of(held[0]) == 1

    with forked(check):
        held.clear()
        kept = [carry(block(2)) for _ in range(20)]
        passed.set()
    assert mark_of(np.stack(kept)) == 2


def test_a_child_that_drops_an_inherited_result_does_not_end_its_parents_lease(connect, shm):
    client = connect(shm=shm)
    carry = through_pop(client)
    held = [carry(block(1))]

    def drop():
        held.clear()
        client.stats()

    with forked(drop):
        pass
    kept = [carry(block(2)) for _ in range(20)]
    assert (mark_of(held[0]), mark_of(np.stack(kept))) == (1, 2)


def test_a_result_kept_across_a_broken_connection_is_not_recycled(connect, proxy, shm):
    carry = through_pop(connect(proxy.address, shm=shm))
    held = carry(block(1))
    proxy.cut()
    kept = [carry(block(2)) for _ in range(20)]
    assert (mark_of(held), mark_of(np.stack(kept))) == (1, 2)


def test_two_reads_of_one_value_are_apart(connect, shm):
    client = connect(shm=shm)
    client.store()["k"] = block(1)
    client.weights("w").publish(block(1))
    subscriber = client.weights("w").subscribe()
    for read in (lambda: client.store()["k"]), (lambda: subscriber.latest().data):
        first, second = read(), read()
        first[:] = 2
        assert (mark_of(second), mark_of(read())) == (1, 1)
