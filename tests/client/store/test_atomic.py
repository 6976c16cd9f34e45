"""The store's atomic operations, alone and under contention."""

import contextlib
import math

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, in_thread
from tests.shm.helpers import LARGE, block, forked, mark_of, one_transport


@pytest.fixture
def store(connect, shm):
    return connect(shm=shm).store()


@pytest.fixture
def race(connect, shm):
    """Calls `function(store, index)` from four clients at once, and returns the results."""

    def race(function):
        stores = [connect(shm=shm).store() for _ in range(4)]
        futures = [in_thread(function, store, index) for index, store in enumerate(stores)]
        return [future.result(PATIENCE) for future in futures]

    return race


@one_transport
def test_add_starts_at_zero_and_returns_the_sum(store):
    sums = [store.add("k", amount) for amount in (0, 2, np.int64(-3), 1 << 70, -(1 << 70), 0.5)]
    assert repr(sums) == repr([0, 2, -1, (1 << 70) - 1, -1, -0.5])
    assert store["k"] == -0.5


@one_transport
def test_add_takes_every_float(store):
    assert store.add("k", math.inf) == math.inf
    assert math.isnan(store.add("k", math.nan))


def test_add_sums_arrays_and_tensors_in_the_kind_and_dtype_that_is_stored(store):
    store.add("k", torch.ones(LARGE, requires_grad=True))
    store.add("k", np.ones(LARGE, np.float32))
    total = store.add("k", 1)
    assert not total.requires_grad
    assert all(value.dtype == torch.float32 and mark_of(value) == 3 for value in (total, store["k"]))


@pytest.mark.parametrize(
    ("stored", "amount"),
    [("text", 1), (None, 1), ({"a": np.ones(1)}, 1), (1, "1"), (1, True), (1, [1]), (np.ones(2), np.ones(3))],
    ids=repr,
)
@one_transport
def test_add_refuses_what_cannot_be_summed_and_changes_nothing(store, stored, amount):
    store["k"] = stored
    with pytest.raises(tb.Invalid):
        store.add("k", amount)
    assert repr(store["k"]) == repr(stored)


@pytest.mark.parametrize("times", [100, pytest.param(1000, marks=pytest.mark.system)])
def test_eight_processes_that_add_to_one_key_lose_nothing(store, times):
    def count():
        for _ in range(times):
            store.add("k", 1)

    with contextlib.ExitStack() as children:
        for _ in range(8):
            children.enter_context(forked(count))
    assert store["k"] == 8 * times


@pytest.mark.parametrize("amount", [1, block(1)], ids=["number", "array"])
def test_racing_adds_each_see_a_sum_of_their_own(race, amount):
    sums = race(lambda store, _: [mark_of(store.add("k", amount)) for _ in range(10)])
    assert sorted(total for own in sums for total in own) == list(range(1, 41))


@one_transport
def test_compare_set_writes_only_over_the_expected_value(store):
    assert store.compare_set("k", 0, "wrong") is False
    assert store.compare_set("k", None, 1) is True
    assert store.compare_set("k", None, "wrong") is False
    assert store.compare_set("k", 2, "wrong") is False
    assert store.compare_set("k", 1, 2) is True
    assert store["k"] == 2


def test_compare_set_compares_trees_and_arrays_by_dtype_shape_and_bits(store):
    stored = {"a": np.array([1, np.nan]), "b": [block(1), math.nan]}
    store["k"] = stored
    for other in np.array([2, np.nan]), stored["a"].astype(np.float32), stored["a"][None], 1:
        assert not store.compare_set("k", stored | {"a": other}, "wrong")
    assert store.compare_set("k", stored | {"a": torch.from_numpy(stored["a"])}, "right")


@one_transport
def test_racing_compare_set_loops_lose_no_update(store, race):
    def append(store, index):
        for _ in range(10):
            while not store.compare_set("k", log := store["k"], [*log, index]):
                pass

    store["k"] = []
    race(append)
    assert sorted(store["k"]) == sorted([0, 1, 2, 3] * 10)


@one_transport
def test_racing_setdefaults_agree(race):
    first, *others = race(lambda store, index: [store.setdefault(str(key), index) for key in range(30)])
    assert others == [first] * 3


@one_transport
def test_racing_pops_get_each_value_once(store, race):
    store.set_many({str(key): key for key in range(30)})
    popped = race(lambda store, _: [store.pop(str(key), None) for key in range(30)])
    assert sorted(value for own in popped for value in own if value is not None) == list(range(30))


def test_get_many_never_sees_half_of_a_set_many(store, race):
    def write_and_read(store, index):
        seen = []
        for step in range(10):
            store.set_many({"small": 10 * index + step, "large": block(10 * index + step)})
            values = store.get_many(["small", "large"])
            seen.append(values["small"] - mark_of(values["large"]))
        return seen

    assert race(write_and_read) == [[0] * 10] * 4


@pytest.mark.parametrize(("dtype", "amount"), [(np.int32, 0.5), (np.uint8, -1)])
def test_add_casts_nothing(client, dtype, amount):
    client.store()["k"] = np.ones(2, dtype)
    with pytest.raises(tb.Invalid, match="'k'"):
        client.store().add("k", amount)
    assert client.store()["k"].dtype == dtype
