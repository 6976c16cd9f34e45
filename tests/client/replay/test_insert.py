"""What goes into a table comes out the same, and what does not fit is refused whole."""

from collections import OrderedDict

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, total
from tests.helpers import contents, numbered

MEGABYTE = 1 << 18  # in float32


def test_samples_are_whole_items_that_were_inserted(client):
    replay = client.replay("t", capacity=100)
    replay.insert(numbered(0, 10))
    sample = replay.sample(64)
    assert sample.data["obs"].shape == (64, 3)
    assert set(sample.data["n"]) <= set(range(10))
    assert (sample.data["obs"] == sample.data["n"][:, None]).all()


def test_pipelined_inserts_of_every_size_keep_their_order(connect, shm):
    replay = connect(shm=shm).replay("t", capacity=1000)
    start = 0
    for count in [1, 3, 1, 40, 2, 300, 1, 1, 9, 70, 1]:  # joined, alone, and cut into chunks
        replay.insert(numbered(start, start + count, width=4096))
        start += count
    replay.flush()
    assert contents(replay) == list(range(start))


def test_an_item_larger_than_a_chunk_arrives_whole(connect, shm):
    replay = connect(shm=shm).replay("t", capacity=2)
    item = np.arange(9 * MEGABYTE + 1, dtype=np.float32)[None]
    replay.insert(item)
    np.testing.assert_array_equal(replay.sample(1).data, item)


def test_nested_trees_keep_their_containers(client):
    replay = client.replay("t", capacity=4)
    replay.insert({"a": [np.ones(1), (np.full((1, 2), 2),)], "b": {7: np.array([True])}})
    data = replay.sample(1).data
    assert repr(data) == repr({"a": [np.ones(1), (np.full((1, 2), 2),)], "b": {7: np.array([True])}})


def test_the_order_of_keys_does_not_matter(client):
    replay = client.replay("t", capacity=2)
    replay.insert(numbered(0, 1))
    replay.insert(dict(reversed(numbered(1, 2).items())))
    replay.insert(OrderedDict(reversed(numbered(2, 3).items())))
    assert contents(replay) == [1, 2]


@pytest.mark.parametrize(
    "column",
    [
        np.arange(6, dtype=">i4").reshape(1, 6),
        np.arange(24.0).reshape(1, 4, 6)[:, ::2, ::-1],
        np.asfortranarray(np.arange(6, dtype=np.float16).reshape(1, 2, 3)),
        np.broadcast_to(np.uint8(7), (1, 300_000)),
        np.array([1 + 2j]),
        np.zeros((1, 0), np.float32),
    ],
    ids=["big-endian", "strided", "fortran", "broadcast", "complex", "empty"],
)
def test_awkward_arrays_come_back_equal(client, column):
    replay = client.replay("t", capacity=2)
    replay.insert(column)
    np.testing.assert_array_equal(replay.sample(1).data, column, strict=True)


def test_leaves_come_back_as_the_kind_they_went_in_as(client):
    replay = client.replay("t", capacity=2)
    hidden = torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16, requires_grad=True)
    replay.insert({"array": np.ones(1), "hidden": hidden * 2})
    data = replay.sample(1).data
    assert type(data["array"]) is np.ndarray
    assert not data["hidden"].requires_grad
    torch.testing.assert_close(data["hidden"], hidden.detach() * 2, rtol=0, atol=0)


def test_a_numpy_client_gets_arrays_for_tensors(connect):
    connect().replay("t", capacity=2).insert(torch.ones(1, 2))
    sample = connect(numpy=True).replay("t").sample(1)
    assert {type(part) for part in (sample.data, sample.ids, sample.weights, sample.probabilities)} == {np.ndarray}
    assert sample.data.tolist() == [[1, 1]]


def test_an_empty_batch_adds_nothing(client):
    replay = client.replay("t", capacity=4, alpha=0.6)
    replay.insert(numbered(0, 0), [])
    replay.insert(numbered(0, 1))
    replay.insert(numbered(0, 0))
    replay.flush()
    assert total(replay, "inserts") == 1


@pytest.mark.parametrize("width", [3, MEGABYTE, 5 * MEGABYTE])
def test_overwriting_the_source_right_after_insert_changes_nothing(connect, shm, width):
    replay = connect(shm=shm).replay("t", capacity=3)
    batch = numbered(0, 1, width)
    for n in range(3):
        batch["n"][:] = batch["obs"][:] = n
        replay.insert(batch)
        batch["n"][:] = batch["obs"][:] = -1
    replay.flush()
    assert contents(replay) == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"obs": np.zeros((2, 4), np.float32)}, ["'obs'", "(4,)", "(3,)"]),
        ({"obs": np.full((2, 3), 1e300)}, ["'obs'", "float64", "float32"]),
        ({"obs": np.zeros((5, 3), np.float32)}, ["'obs'", "5", "'n'", "2"]),
        ({"obs": None}, ["'obs'", "missing"]),
        ({"reward": np.zeros(2)}, ["'reward'", "not a field"]),
        ({"obs": np.float32(1)}, ["'obs'", "first axis"]),
        ({"obs": np.array(["a", "b"])}, ["'obs'", "text"]),
    ],
    ids=["shape", "dtype", "length", "missing", "extra", "scalar", "text"],
)
def test_a_batch_that_does_not_fit_names_the_field_and_leaves_nothing_behind(client, change, words):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 1))
    batch = {key: leaf for key, leaf in {**numbered(5, 7), **change}.items() if leaf is not None}
    with pytest.raises(tb.Invalid) as caught:
        replay.insert(batch)
    assert [word for word in words if word not in str(caught.value)] == []
    replay.insert(numbered(1, 2))
    assert contents(replay) == [0, 1]


@pytest.mark.parametrize("batch", [{}, None, 3, "text", [1, None], {"a": np.ones(2), "b": np.ones(3)}], ids=repr)
def test_a_refused_first_batch_does_not_fix_the_fields(client, batch):
    replay = client.replay("t", capacity=10)
    with pytest.raises(tb.Invalid):
        replay.insert(batch)
    replay.insert(numbered(0, 2))
    assert contents(replay) == [0, 1]


def test_like_fixes_the_fields_before_any_insert(client):
    replay = client.replay("t", capacity=10, like={"n": 0, "obs": np.zeros(3, np.float32)})
    with pytest.raises(tb.Invalid, match=r"'obs'.*\(4,\).*\(3,\)"):
        replay.insert(numbered(0, 1, width=4))
    replay.insert(numbered(0, 2))
    assert contents(replay) == [0, 1]


def test_the_first_insert_fixes_the_fields_for_other_clients(connect):
    connect().replay("t", capacity=10).insert(numbered(0, 1))
    with pytest.raises(tb.Invalid, match="'obs'"):
        connect().replay("t").insert(numbered(0, 1, width=4))


@pytest.mark.parametrize("batches", [[1] * 12, [3, 3, 3, 3], [4, 8], [12]], ids=str)
@one_broker
def test_a_full_table_evicts_its_oldest(client, batches):
    replay = client.replay("t", capacity=5)
    for count, stop in zip(batches, np.cumsum(batches), strict=True):
        replay.insert(numbered(stop - count, stop))
        replay.flush()
    assert contents(replay) == [7, 8, 9, 10, 11]
    assert total(replay, "evictions") == 7


@pytest.mark.parametrize(
    ("limits", "held"),
    [({"max_bytes": 119}, 5), ({"max_bytes": 119, "capacity": 3}, 3), ({"max_bytes": 40, "capacity": 9}, 2)],
)
def test_the_tighter_of_max_bytes_and_capacity_holds(client, limits, held):
    replay = client.replay("t", **limits)
    replay.insert(numbered(0, 12))  # of 20 bytes each
    assert contents(replay) == list(range(12 - held, 12))


@one_broker
def test_a_failed_background_insert_raises_at_the_next_call_and_only_once(connect, proxy):
    replay, other = connect(proxy.address).replay("t"), connect()
    first = other.replay("t", capacity=5)
    replay.insert(numbered(0, 1))
    replay.flush()
    proxy.stall()  # so that the writer does not hear of the change
    first.delete()
    assert len(other.replay("t", capacity=5, like=np.zeros(2))) == 0
    replay.insert(numbered(1, 2))
    proxy.resume()
    with pytest.raises(tb.Invalid, match="not a field"):
        replay.flush()
    replay.insert(np.ones((2, 2)))
    replay.flush()
    assert len(replay) == 2


def test_a_background_failure_raises_once_at_any_handle_of_the_table(client):
    creator, attached = client.replay("t", capacity=10), client.replay("t")
    creator.insert(numbered(0, 1))
    client.finish()
    creator.insert(numbered(1, 2))
    with pytest.raises(tb.Finished):
        attached.flush()
    creator.flush()


def test_inserted_counts_every_writers_items_and_the_evicted(client):
    assert client.replay("absent").inserted == 0
    replay = client.replay("t", capacity=9)
    replay.insert(numbered(0, 20))
    replay.stream().extend(numbered(20, 25))
    assert (replay.inserted, len(replay)) == (25, 9)
    replay.delete()
    assert replay.inserted == 0
