"""Arrays of other libraries, and arrays of objects, on every path."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch

import tensorbroker as tb

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


class Lazy:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


class Interface:
    def __init__(self, array):
        self.array, self.__array_interface__ = array, array.__array_interface__


class Packed:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Reluctant(Packed):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit conversion")


@dataclasses.dataclass
class Frames:
    array: np.ndarray
    __array__ = Lazy.__array__


foreign = pytest.mark.parametrize("make", [Lazy, Interface, Packed, Reluctant, Frames])


def is_grid(found, grid=GRID):
    return type(found) is np.ndarray and found.dtype == grid.dtype and np.array_equal(found, grid)


def test_a_value_brings_them_back_as_numpy(as_value):
    assert all(map(is_grid, as_value([make(GRID) for make in (Lazy, Interface, Packed, Reluctant, Frames)])))


@foreign
def test_a_table_takes_them_as_columns_and_as_entries_of_a_list(as_batches, make):
    assert is_grid(as_batches({"obs": make(GRID)}, {"obs": list(map(make, GRID))})["obs"], np.tile(GRID, (2, 1)))


def test_a_table_takes_them_wherever_it_takes_an_array(client):
    like = {"obs": Lazy(GRID[0]), "tokens": Lazy(np.arange(2))}
    replay = client.replay("t", capacity=8, alpha=1, like=like, ragged="tokens")
    replay.stream().add(like, priorities=Packed(np.array(1.0)))
    ids = replay.sample(1).ids
    replay.update(Packed(ids), {"obs": Lazy(GRID[1:])})
    replay.update_priorities(Lazy(ids), Packed(np.ones(1)))
    data = replay.sample(1).data
    assert (data["obs"].tolist(), data["tokens"][0].tolist()) == ([[3, 4, 5]], [0, 1])


@foreign
def test_nstep_takes_them(make):
    flags = make(np.zeros(2, bool))
    batch = tb.NStep(n=1, num_envs=2).add(make(GRID), [0, 1], make(np.ones(2)), (make(GRID),), flags, flags)
    assert is_grid(batch["obs"]) and is_grid(batch["next_obs"][0])


def test_a_store_adds_them_and_compares_with_them(client):
    store = client.store()
    store.add("sum", Lazy(GRID))
    assert is_grid(store.add("sum", Packed(GRID)), 2 * GRID)
    assert not store.compare_set("sum", Lazy(GRID), None)
    assert store.compare_set("sum", Lazy(2 * GRID), np.array([{"a": 1}], object))
    assert store.compare_set("sum", np.array([{"a": 1}], object), None)


def test_a_reservation_and_a_collate_function_may_use_them(client):
    queue = client.queue("q", capacity=2)
    with queue.reserve(like=Lazy(GRID)) as out:
        out[...] = GRID
    with queue.batches(1, collate=lambda items: Lazy(items[0]), device="cpu") as batches:
        assert torch.equal(next(batches), torch.from_numpy(GRID))


def test_they_are_no_target_for_weights_and_the_error_says_what_is(client):
    client.weights("w").publish({"w": Lazy(GRID), "b": GRID})
    subscriber = client.weights("w").subscribe()
    for other in Lazy(GRID), np.zeros_like(GRID):
        with pytest.raises(tb.Invalid, match=r"take latest\(\).data, or load into NumPy copies"):
            subscriber.load_into({"w": Lazy(GRID), "b": other}, wait=True)
    assert is_grid(subscriber.latest().data["w"])


def test_an_array_of_objects_or_text_travels_as_a_list(as_value):
    objects = np.array([None, {"return": 1.5}, GRID], object)
    got = as_value({"objects": objects, "text": np.array([["a", "é"]]), "lazy": Lazy(np.array([b"x"]))})
    assert (got["objects"][:2], got["text"], got["lazy"]) == ([None, {"return": 1.5}], [["a", "é"]], [b"x"])
    assert is_grid(got["objects"][2])


def test_arrays_of_objects_that_repeat_never_travel_as_pointers(client):
    queue = client.queue("q", capacity=8)
    for number in range(4):
        queue.put({"info": np.array([number, None], object)}, wait=False)
    assert [queue.pop()["info"] for _ in range(4)] == [[number, None] for number in range(4)]


def test_the_info_of_a_vector_environment_travels(as_value):
    envs = gym.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    envs.reset(seed=0)
    while "final_obs" not in (info := envs.step(np.array([0, envs.np_random[0].integers(2)]))[-1]):
        pass
    got = as_value(info)
    assert [each is not None for each in got["final_obs"]] == got["_final_obs"].tolist()
    assert is_grid(got["final_obs"][0], info["final_obs"][0])


def test_an_array_of_objects_is_a_column_if_they_stack(as_batches):
    rows = np.empty(2, object)
    rows[:] = list(GRID)
    data = as_batches({"obs": rows, "reward": np.array([1, 0.5], object)})
    assert is_grid(data["obs"]) and data["reward"].tolist() == [1, 0.5]


def test_a_librarys_own_failure_names_the_leaf(client):
    class Broken:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("it was deleted\nand more")

    writes = client.queue("q", capacity=1).put, client.replay("t", capacity=1).insert, client.weights("w").publish
    for write in writes:
        with pytest.raises(tb.Invalid, match=r"^'a.b': a Broken cannot be made a NumPy array: it was deleted$"):
            write({"a": {"b": Broken()}})
