"""Shared memory is chosen by itself, for large values, on the broker's host."""

import numpy as np
import pytest

from tests.shm.helpers import CHUNKED, block, is_mapped, linux_only, mark_of
from tests.shm.routes import ROUTES, through_pop, through_replay, through_the_store

pytestmark = linux_only


def own_figures(client):
    (figures,) = (entry for entry in client.stats()["clients"] if entry["name"] == "watched")
    return figures


@pytest.mark.parametrize("route", ROUTES)
def test_large_values_cross_the_socket_only_without_shared_memory(connect, shm, route):
    client = connect(shm=shm, name="watched")
    assert mark_of(route(client)(block(1, CHUNKED))) == 1
    figures = own_figures(client)
    assert figures["transport"] == ("shm" if shm else "tcp")
    assert (figures["bytes_in"] < CHUNKED // 10) == shm
    assert not shm or figures["bytes_out"] < CHUNKED // 10


@pytest.mark.parametrize("route", [through_pop, through_the_store, through_replay])
def test_large_results_are_mapped_and_small_ones_are_not(connect, shm, route):
    client = connect(shm=shm)
    assert is_mapped(route(client)(block(1))) == shm
    client.reset()
    assert not is_mapped(route(client)(block(1, 1024)))


@pytest.mark.parametrize("size", [256 << 10, (256 << 10) + 4, CHUNKED])
def test_clients_on_different_transports_read_each_others_values(connect, shm, size):
    writer, reader = connect(shm=shm), connect(shm=not shm)
    tree = {"odd": np.arange(3, dtype=np.uint8), "large": np.arange(size // 4, dtype=np.int32)[::-1]}
    writer.queue("q", capacity=1).put(tree)
    writer.store()["k"] = tree
    writer.weights("w").publish(tree)
    for result in reader.queue("q").pop(), reader.store()["k"], reader.weights("w").subscribe().latest().data:
        assert all(np.array_equal(result[key], tree[key]) for key in tree)


def test_a_reservation_is_shared_memory_itself(connect, shm):
    with connect(shm=shm).queue("q", capacity=1).reserve(like=block(0)) as out:
        assert is_mapped(out) == shm
