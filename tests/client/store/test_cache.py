"""On the broker's host, a key that has not changed is read with no message, and no read is ever stale."""

import numpy as np
import psutil
import pytest
import torch

import tensorbroker as tb
from tensorbroker.client import read_cache
from tensorbroker.client.batcher import Batcher
from tensorbroker.client.io_thread import IoThread
from tensorbroker.server.auth import Keyring
from tests.helpers import PATIENCE, in_child, in_thread, numbered, stats_of, until, until_waiting
from tests.shm.helpers import linux_only

pytestmark = linux_only


@pytest.fixture
def store(client):
    """Its client has connected, and so knows that it shares the broker's memory."""
    len(store := client.store())
    return store


@pytest.fixture
def other(connect):
    return connect(shm=False).store()


def requests_of(store):
    """The id of the client's next request, which asking uses up."""
    return next(store._connector.connection._io.session.ids)


def test_an_unchanged_key_costs_no_message_whether_or_not_it_is_set(store, other):
    other.update(flag=False, mean=np.ones(3))

    def poll():
        assert (store["flag"], store.wait("flag"), store.get("absent", 7)) == (False, False, 7)
        assert ("flag" in store, "unset" in store, len(store.get_many(["flag", "mean"]))) == (True, False, 2)

    poll()
    before = requests_of(store)
    for _ in range(10):
        poll()
    assert requests_of(store) == before + 1


CHANGES = {
    "set": (lambda store: store.update(k=2), 2),
    "add": (lambda store: store.add("k", 2), 3),
    "compare_set": (lambda store: store.compare_set("k", 1, 2), 2),
    "pop": (lambda store: store.pop("k"), None),
    "clear": (lambda store: store.clear(), None),
    "delete": (lambda store: store.delete(), None),
    "reset": (lambda store: store._connector.connection.remove(None, "", None), None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_read_sees_every_write_that_was_acknowledged_before_it(store, other, change):
    write, expected = CHANGES[change]
    assert (store.get("k"), "k" in store) == (None, False)
    other["k"] = 1
    assert ("k" in store, store["k"], store["k"]) == (True, 1, 1)
    write(other)
    assert ("k" in store, store.get("k")) == (expected is not None, expected)


def test_keys_that_are_set_together_are_read_together(store, other):
    def write():
        for number in range(1, 301):
            other.set_many({"a": number, "b": number})

    other.set_many({"a": 0, "b": 0})
    writer, last = in_thread(write), 0
    while last < 300 and not (writer.done() and writer.exception()):
        a, b = store.get_many(["a", "b"]).values()
        assert last <= a == b
        last = a
    writer.result(PATIENCE)


def test_a_wait_for_a_key_that_is_cached_as_absent_still_waits(store, other):
    assert store.get("k") is None
    waiting = in_thread(store.wait, "k")
    until_waiting(store)
    other["k"] = 1
    assert waiting.result(PATIENCE) == 1


@pytest.mark.parametrize("size", [3, 2000, 20_000])
def test_changing_what_was_read_changes_no_later_read(store, size):
    store["k"] = {"array": np.zeros(size), "tensor": torch.zeros(2), "list": [0, {"deep": 0}]}
    store["plain"] = np.zeros(size)
    for _ in range(3):
        tree, plain = store["k"], store["plain"]
        assert not (tree["array"].any() or tree["tensor"].any() or plain.any())
        assert tree["list"] == [0, {"deep": 0}]
        tree["array"][:] = tree["tensor"][:] = plain[:] = tree["list"][1]["deep"] = 1
        tree["list"].append(1)


def test_a_shared_buffer_is_never_cached(store):
    live = store.shared("live", like=np.zeros(2))
    for number in range(3):
        live[:] = number
        assert store["live"].tolist() == [number, number]


def test_a_hit_sends_the_inserts_that_linger(client, store, connect, monkeypatch):
    replay, watched = client.replay("t", capacity=10), connect().replay("t")
    store["k"] = 1
    replay.insert(numbered(0, 1))
    replay.flush()
    assert store["k"] == 1
    monkeypatch.setattr(Batcher, "linger", 10 * PATIENCE)
    replay.insert(numbered(1, 2))
    until(lambda: store["k"] == 1 and len(watched) == 2)
    assert stats_of(store)["reads"] == 1


def test_the_cache_is_bounded(store, monkeypatch):
    monkeypatch.setattr(read_cache, "CAPACITY", 100_000)
    values = {str(number): np.full(1000, number) for number in range(50)}
    store.set_many(values)
    assert all((store[key] == value).all() for _ in range(2) for key, value in values.items())
    cache = store._connector.connection.read_cache
    assert 0 < sum(len(read.data) for reads in (cache._new, cache._old) for read in reads.values()) <= 100_000


def test_a_forked_child_reads_afresh(store, other):
    store["k"] = 1
    assert store["k"] == 1

    def child():
        other["k"] = 2
        return store["k"]

    assert in_child(child) == store["k"] == 2


def test_a_closed_client_reads_nothing(client, store):
    store["k"] = 1
    assert store["k"] == 1
    client.close()
    with pytest.raises(tb.Error, match="closed"):
        store["k"]


@pytest.mark.system
def test_the_cache_dies_with_its_broker_before_the_socket_tells_of_that(connect, broker, monkeypatch):
    len(store := connect(broker.address).store())
    store["k"] = 1
    assert store["k"] == 1
    cache = store._connector.connection.read_cache
    assert cache.find("default", ["k"])
    monkeypatch.setattr(IoThread, "_reconnect", lambda io: None)
    psutil.Process(broker.pid).kill()
    broker.close()
    assert cache.find("default", ["k"]) is None


@pytest.mark.system
def test_a_revoked_key_voids_the_cache(connect, tmp_path):
    keyring = Keyring(tmp_path)
    key = keyring.create()
    with tb.serve(keys=tmp_path) as broker:
        len(store := connect(broker.address, key=key).store())
        store["k"] = 1
        assert store["k"] == 1
        cache = store._connector.connection.read_cache  # A client that is frozen would hold on to it like this.
        assert cache.find("default", ["k"])
        keyring.revoke("client")
        until(lambda: cache.find("default", ["k"]) is None)
        with pytest.raises(tb.Unauthorized):
            store["k"]
