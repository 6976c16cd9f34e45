"""The store within the broker's memory limit."""

import numpy as np
import pytest

import tensorbroker as tb
from tests.shm.helpers import block, linux_only, mark_of

MB = 1 << 20


@pytest.fixture(scope="module")
def small_broker():
    with tb.serve(max_memory=16 * MB) as broker:
        yield broker


@pytest.fixture
def open_store(connect, small_broker):
    yield lambda shm: connect(small_broker.address, shm=shm).store()
    connect(small_broker.address).reset()


@pytest.fixture
def store(open_store, shm):
    return open_store(shm)


@pytest.mark.parametrize("size", [2 * MB, 6 * MB, 20 * MB])
def test_a_write_past_the_limit_is_refused_and_evicts_nothing(store, size):
    store.set_many({"a": block(1, 15 * MB), "b": block(2, 64)})
    for key in "b", "new":
        with pytest.raises(tb.LimitExceeded, match="max_memory"):
            store[key] = block(3, size)
    assert {key: mark_of(value) for key, value in store.items()} == {"a": 1, "b": 2}


def test_set_many_past_the_limit_sets_none_of_its_keys(store):
    with pytest.raises(tb.LimitExceeded):
        store.set_many({"small": 1, "a": block(1, 9 * MB), "b": block(2, 9 * MB)})
    assert len(store) == 0


def test_a_value_that_is_replaced_no_longer_counts(store):
    store["rest"] = block(0, 12 * MB)
    for mark in range(8):
        store["k"] = block(mark, 3 * MB)
    assert mark_of(store["k"]) == 7


@pytest.mark.parametrize("remove", [lambda s: s.pop("a"), lambda s: s.clear(), lambda s: s.delete()])
def test_removing_a_value_frees_its_memory(store, remove):
    store["a"] = block(1, 12 * MB)
    remove(store)
    store["b"] = block(2, 12 * MB)
    assert list(store) == ["b"]


@linux_only
def test_a_shared_buffer_past_the_limit_is_refused(open_store):
    store = open_store(shm=True)
    with pytest.raises(tb.LimitExceeded):
        store.shared("k", like=np.empty(17 * MB, np.uint8))
    assert len(store) == 0


@linux_only
def test_idle_segments_give_way_to_a_shared_buffer(connect):
    with tb.serve(max_memory=16 * MB) as broker:
        store = connect(broker.address).store()
        store["old"] = block(1, 12 * MB)
        del store["old"]
        assert not store.shared("k", like=np.empty(8 * MB, np.uint8)).any()
