"""`store.shared`: one live buffer for every process on the broker's host."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, in_thread, run_script, until_waiting
from tests.shm.helpers import block, die, forked, linux_only, mark_of, run_until_killed

pytestmark = linux_only


@pytest.fixture
def store(client):
    return client.store()


def test_it_starts_as_zeros_of_the_shape_dtype_and_kind_of_like(store):
    buffer = store.shared("k", like={"t": torch.ones(2, 3, dtype=torch.bfloat16), "n": [np.ones((), np.int8)]})
    assert torch.equal(buffer["t"], torch.zeros(2, 3, dtype=torch.bfloat16))
    assert repr(buffer["n"]) == repr([np.zeros((), np.int8)])


def test_it_starts_as_zeros_in_a_recycled_segment(store):
    for _ in range(5):
        buffer = store.shared("k", like=block(1))
        assert mark_of(buffer) == 0
        buffer[:] = 9
        del buffer, store["k"]


def test_another_process_sees_writes_and_makes_its_own(store, shared_broker, namespace):
    buffer = store.shared("k", like=np.empty(2, np.int64))
    buffer[0] = 20
    script = """
        import sys, numpy as np, tensorbroker as tb
        buffer = tb.connect(sys.argv[1], namespace=sys.argv[2]).store().shared("k", like=np.empty(2, np.int64))
        buffer[1] = buffer[0] + 1
    """
    run_script(script, shared_broker.address, namespace)
    assert buffer.tolist() == [20, 21]


def test_a_forked_child_writes_to_the_buffer_that_it_inherits(store):
    buffer = store.shared("k", like=block(0))
    with forked(buffer.fill, 3):
        pass
    assert mark_of(buffer) == 3


def test_it_outlives_a_creator_that_is_killed(store):
    def create():
        buffer = store.shared("k", like=block(0))
        buffer[:] = 4
        die()

    run_until_killed(create)
    for mark in range(5):
        store["other"] = block(mark)
    assert mark_of(store.shared("k")) == 4


def test_clients_that_race_to_create_it_get_the_same_one(connect):
    futures = [in_thread(connect().store().shared, "k", like=np.empty(4, int)) for _ in range(4)]
    buffers = [future.result(PATIENCE) for future in futures]
    for index, buffer in enumerate(buffers):
        buffer[index] = index + 1
    assert [buffer.tolist() for buffer in buffers] == [[1, 2, 3, 4]] * 4


def test_each_caller_gets_the_kind_of_its_own_like(store):
    store.shared("k", like=torch.empty(2))[0] = 1
    assert repr(store.shared("k", like=np.empty(2, np.float32))) == repr(np.array([1, 0], np.float32))


def test_without_like_it_waits_for_the_creator(store, connect):
    with pytest.raises(tb.Timeout, match="'k'"):
        store.shared("k", timeout=0.01)
    attached = in_thread(connect().store().shared, "k")
    until_waiting(store)
    store.shared("k", like=block(0))[:] = 5
    assert mark_of(attached.result(PATIENCE)) == 5


def test_an_ordinary_read_is_a_copy_of_that_moment(store, connect, shm):
    buffer = store.shared("k", like=block(0))
    buffer[:] = 1
    copy = connect(shm=shm).store()["k"]
    buffer[:] = 2
    assert mark_of(copy) == 1
    copy[:] = 3
    assert mark_of(buffer) == 2


def test_it_raises_without_shared_memory(store, connect):
    store.shared("k", like=block(0))
    for key in "k", "new":
        with pytest.raises(tb.Invalid, match="shared memory"):
            connect(shm=False).store().shared(key, like=block(0))


@pytest.mark.parametrize(
    "like", [np.empty(3), np.empty(2, np.int64), {"a": np.empty(2)}], ids=["shape", "dtype", "tree"]
)
def test_a_like_that_differs_is_refused(store, like):
    store.shared("k", like=np.empty(2))
    with pytest.raises(tb.Invalid, match=r"'k' is float64 \(2,\)"):
        store.shared("k", like=like)


@pytest.mark.parametrize("like", [1, "text", {}, [np.empty(1), np.float32(1)]], ids=repr)
def test_like_must_be_made_of_arrays(store, like):
    with pytest.raises(tb.Invalid, match="like must be"):
        store.shared("k", like=like)


def test_a_key_is_either_shared_or_ordinary(store):
    store["ordinary"] = block(1)
    store.shared("live", like=block(0))
    with pytest.raises(tb.Invalid, match="ordinary value"):
        store.shared("ordinary", like=block(0))
    with pytest.raises(tb.Invalid, match="shared buffer"):
        store["live"] = block(1)


def test_a_deleted_buffer_stays_with_its_holders_and_apart_from_its_successor(store):
    old = store.shared("k", like=block(0))
    old[:] = 1
    del store["k"]
    store.shared("k", like=block(0))[:] = 2
    assert mark_of(old) == 1


def test_it_stays_live_after_the_broker_exits(broker, connect):
    clients = [connect(broker.address) for _ in range(2)]
    one, other = (client.store().shared("k", like=block(0)) for client in clients)
    for client in clients:
        client.close()
    broker.close()
    one[:] = 6
    assert mark_of(other) == 6
