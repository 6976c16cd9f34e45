"""The store as a mapping."""

from collections.abc import MutableMapping

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, client_on_each_transport, in_thread, stats_of, until_waiting
from tests.shm.helpers import CHUNKED, LARGE, block, mark_of, one_transport

client = client_on_each_transport


@pytest.fixture
def store(client):
    return client.store()


@pytest.mark.parametrize("size", [64, LARGE, CHUNKED])
def test_a_value_is_a_copy_on_the_way_in_and_on_the_way_out(store, connect, shm, size):
    source = block(1, size)
    store["k"] = source
    source[:] = 2
    store["k"][:] = 3
    assert mark_of(store["k"]) == mark_of(connect(shm=shm).store()["k"]) == 1


def test_a_tree_comes_back_with_its_kinds(store):
    store["k"] = {"tensor": torch.ones(LARGE, dtype=torch.bfloat16), "rest": (np.arange(2), None, "text", 1 << 70)}
    value = store["k"]
    assert torch.equal(value["tensor"], torch.ones(LARGE, dtype=torch.bfloat16))
    assert (value["rest"][0].tolist(), *value["rest"][1:]) == ([0, 1], None, "text", 1 << 70)


@pytest.mark.parametrize(
    "use",
    [
        lambda m: (len(m), list(m), list(m.keys()), list(m.values()), list(m.items())),
        lambda m: ("a" in m, "none" in m, "absent" in m, "" in m, 1 in m),
        lambda m: (m.get("a"), m.get("absent"), m.get("absent", 5), m.get("none", 5), m.get(1, 5)),
        lambda m: (m.pop("a"), m.pop("a", 5), m.pop("none", 5), m.pop("absent", None)),
        lambda m: (m.popitem(), m.popitem()),
        lambda m: (m.setdefault("a", 5), m.setdefault("none", 5), m.setdefault("new", 5), m.setdefault("newer")),
        lambda m: (m.update({"a": 5}, b=6), m.update([("c", 7)]), m.update()),
        lambda m: (m.__delitem__(""), m.__setitem__("a", [2]), m.__setitem__("ключ/\n", 3)),
        lambda m: (m == {"a": 1, "": 0, "none": None}, m == {"a": 1}),
        lambda m: m.clear(),
    ],
    ids=["views", "in", "get", "pop", "popitem", "setdefault", "update", "set and del", "==", "clear"],
)
@one_transport
def test_it_does_what_a_dict_does(store, use):
    model = {"a": 1, "": 0, "none": None}
    store.update(model)
    assert use(store) == use(model)
    assert list(store.items()) == list(model.items())


@one_transport
def test_it_is_a_mutable_mapping_that_is_truthy_when_empty(store):
    assert (isinstance(store, MutableMapping), len(store), bool(store), store.settings) == (True, 0, True, {})


@pytest.mark.parametrize("method", ["__getitem__", "__delitem__", "pop"])
@one_transport
def test_an_absent_key_is_a_key_error(store, method):
    store["other"] = 1
    with pytest.raises(KeyError, match="absent"):
        getattr(store, method)("absent")


@one_transport
def test_popitem_of_an_empty_store_is_a_key_error(store):
    with pytest.raises(KeyError):
        store.popitem()


@pytest.mark.parametrize(
    ("key", "error"),
    [(1, tb.Invalid), (None, tb.Invalid), ("\ud800", tb.Invalid), ("k" * 2000, tb.LimitExceeded)],
    ids=["int", "None", "surrogate", "long"],
)
def test_a_bad_key_is_refused_with_the_rest_of_its_write(store, key, error):
    with pytest.raises(error):
        store.set_many({"good": block(1), key: 1})
    assert len(store) == 0


@one_transport
def test_stores_are_apart_by_name_and_by_namespace(client, connect, namespace):
    client.store()["k"] = 1
    stranger = connect(namespace=f"{namespace}-other")
    assert ["k" in store for store in (client.store("default"), client.store("b"), stranger.store())] == [1, 0, 0]
    stranger.reset()


def test_set_many_and_get_many_carry_values_of_every_size_together(store):
    sizes = {"a": 4, "b": CHUNKED, "c": 100, "d": LARGE, "e": 70_000, "f": 4 << 20}
    store.set_many({"plain": "text"} | {key: block(size, size) for key, size in sizes.items()})
    values = store.get_many([*reversed(sizes), "plain", "a"])
    assert list(values) == [*reversed(sizes), "plain"]
    assert values.pop("plain") == "text"
    assert all(mark_of(value) == value.nbytes == sizes[key] for key, value in values.items())


@one_transport
def test_set_many_and_get_many_take_nothing_and_thousands(store):
    store.set_many({})
    assert store.get_many([]) == {}
    store.set_many({str(n): block(n, 1000) for n in range(5000)})
    assert [mark_of(value) for value in store.get_many(map(str, range(5000))).values()] == list(range(5000))


@one_transport
def test_get_many_names_an_absent_key_and_refuses_a_lone_string(store):
    store["a"] = 1
    with pytest.raises(KeyError, match="absent"):
        store.get_many(["a", "absent"])
    with pytest.raises(tb.Invalid, match="several keys"):
        store.get_many("a")


@one_transport
def test_wait_returns_a_value_that_is_set_already(store):
    store["k"] = None
    assert store.wait("k", timeout=0) is None


def test_a_write_wakes_all_who_wait_for_its_key_and_nobody_else(store, connect, shm):
    waits = [in_thread(connect(shm=shm).store().wait, key) for key in ("k", "k", "count")]
    until_waiting(store, 3)
    store["k"] = block(1)
    assert [mark_of(wait.result(PATIENCE)) for wait in waits[:2]] == [1, 1]
    assert stats_of(store)["waiting"] == 1
    store.add("count", 2)
    assert waits[2].result(PATIENCE) == 2


@one_transport
def test_wait_times_out_naming_its_key(store):
    assert len(store) == 0
    with pytest.raises(tb.Timeout, match="nobody has set key 'k'"):
        store.wait("k", timeout=0.01)


@one_transport
def test_a_wait_outlasts_a_reset(client, store):
    wait = in_thread(store.wait, "k")
    until_waiting(store)
    client.reset()
    store["k"] = 1
    assert wait.result(PATIENCE) == 1


def test_delete_empties_a_store_and_its_handle_carries_on(store):
    store["old"] = block(1)
    store.delete()
    store["new"] = 2
    assert dict(store) == {"new": 2}


def test_finish_ends_the_waits_for_absent_keys_and_leaves_the_rest_readable(client, store):
    store["k"] = 1
    wait = in_thread(store.wait, "never")
    until_waiting(store)
    client.finish()
    assert isinstance(wait.exception(PATIENCE), tb.Finished)
    assert (store["k"], store.wait("k"), dict(store)) == (1, 1, {"k": 1})


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.__setitem__("k", block(2)),
        lambda store: store.set_many({"k": 2}),
        lambda store: store.add("k", 1),
        lambda store: store.compare_set("k", 1, 2),
        lambda store: store.pop("k"),
        lambda store: store.clear(),
    ],
    ids=["set", "set_many", "add", "compare_set", "pop", "clear"],
)
@one_transport
def test_writes_are_refused_after_finish(client, store, write):
    store["k"] = 1
    client.finish()
    with pytest.raises(tb.Finished):
        write(store)
    assert store["k"] == 1
