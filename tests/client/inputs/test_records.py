"""Named tuples and dataclasses, on every path."""

import collections
import copy
import dataclasses
import logging
import pickle

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker.wire import header, records
from tests.helpers import Restartable, run_script, until

Step = collections.namedtuple("Step", "obs reward")
Stop = collections.namedtuple("Stop", "abc defghi")  # Its names take as many bytes.


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    obs: np.ndarray
    reward: float


@dataclasses.dataclass
class Statistics:
    mean: np.ndarray
    count: float = 0.0


def steps(count=2):
    return Step(np.ones((count, 3)), np.arange(count))


def test_a_named_tuple_keeps_its_fields_at_any_depth(as_value):
    got = as_value({"steps": [Step(np.ones(2), Stop(1, "x")), (2, 3)], np.int64(4): Step(None, 0.5)})
    first, plain = got["steps"]
    assert (first.obs.tolist(), first.reward.abc, first.reward.defghi, got[4].reward) == ([1, 1], 1, "x", 0.5)
    assert (type(first).__name__, first._fields, type(plain), got[4]) == ("Step", Step._fields, tuple, (None, 0.5))


def test_it_can_be_pickled_and_copied(client, tmp_path):
    client.store()["k"] = Step(1, 2)
    got = client.store()["k"]
    assert copy.deepcopy(got).reward == got._replace(obs=3).reward == 2
    (path := tmp_path / "step").write_bytes(pickle.dumps(got))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    assert run_script(script, path).stdout == "Step(obs=1, reward=2)\n"


def test_items_of_one_form_keep_their_own_names(client):
    queue = client.queue("q", capacity=16)
    for number in range(8):
        queue.put((Stop if number % 2 else Step)(np.ones(2), number), wait=False)
    got = [queue.pop() for _ in range(8)]
    assert [(each._fields, each[1]) for each in got] == [((Stop if n % 2 else Step)._fields, n) for n in range(8)]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("width", [2, 8000, 80_000])
def test_stacked_batches_keep_the_fields(client, device, width):
    queue = client.queue("q", capacity=16)
    for number in range(8):
        queue.put(Step(np.full(width, number), number), wait=False)
    with queue.batches(4, device=device) as batches:
        for first in 0, 4:
            batch = next(batches)
            assert batch.reward.tolist() == batch.obs[:, -1].tolist() == list(range(first, first + 4))


def test_reserved_and_shared_buffers_keep_them(client):
    queue = client.queue("q", capacity=1)
    with queue.reserve(like=steps()) as out:
        out.obs[...] = 7
    assert (queue.pop().obs == 7).all()
    client.store().shared("k", like=steps()).reward[0] = 5
    assert client.store().shared("k", like=tuple(steps()))[1].tolist() == [5, 0]


def test_a_table_has_the_names_of_its_first_batch_and_takes_plain_tuples(as_batches, connect):
    data = as_batches({"step": steps()}, {"step": tuple(steps())})["step"]
    assert data.reward.tolist() == [0, 1, 0, 1]
    assert connect().replay("t").sample(3).data["step"].obs.shape == (3, 3)


def test_a_table_of_plain_tuples_takes_named_ones(as_batches):
    assert type(as_batches(tuple(steps()), steps())) is tuple


def test_the_same_fields_in_another_order_are_refused(client):
    swapped = collections.namedtuple("Step", "reward obs")
    replay, queue, weights = client.replay("t", capacity=8), client.queue("q", capacity=8), client.weights("w")
    stream, one, other = replay.stream(), {"a": Step(np.ones(1), np.ones(1))}, {"a": swapped(np.ones(1), np.ones(1))}
    for item in one, other:
        queue.put(item)
    for _ in range(2):
        stream.add(one)
    weights.publish(one)
    calls = (
        lambda: replay.insert(other),
        lambda: stream.add(other),
        lambda: next(queue.batches(2)),
        lambda: weights.subscribe().load_into(other, wait=True),
    )
    for call in calls:
        with pytest.raises(tb.Invalid, match=r"'a' has the fields \('reward', 'obs'\), which must be in the order"):
            call()


def test_rows_of_one_form_with_other_names_are_not_stacked_blindly(client):
    swapped, queue = collections.namedtuple("Step", "reward obs"), client.queue("q", capacity=8)
    for make in Step, swapped, Step, swapped:
        queue.put(make(1, 2))
    queue.pop(), queue.pop()
    with pytest.raises(tb.Invalid, match="must be in the order"):
        next(queue.batches(2))


def test_torchs_own_named_results_keep_their_fields(as_value):
    assert as_value(torch.eye(2).max(0)).indices.tolist() == [0, 1]


def test_like_names_the_fields_of_windows_after_a_reset_too(client):
    replay = client.replay("t", capacity=8, length=2, like=Step(np.zeros(3), 0))
    for _ in range(2):
        replay.stream().extend(tuple(steps()))
        assert replay.sample(1).data.reward.tolist() == [[0, 1]]
        client.reset()


def test_names_reach_every_shard_and_a_saved_file(connect, addresses, tmp_path):
    client = connect(addresses)
    replay = client.replay("t", capacity=30)
    replay.insert(steps(30))
    assert {replay.sample(1).data._fields for _ in range(30)} == {Step._fields}
    replay.save(tmp_path / "t")
    client.replay("loaded").load(tmp_path / "t")
    assert client.replay("loaded").sample(1).data._fields == Step._fields
    client.reset()


@pytest.mark.parametrize("journal", [True, False])
def test_names_outlast_a_restart(connect, vacant_address, tmp_path, journal):
    site = Restartable(vacant_address, data_dir=tmp_path if journal else None)
    site.start()
    try:
        writer = connect(vacant_address)
        writer.replay("t", capacity=8).insert(steps())
        writer.replay("t").flush()
        if journal:
            writer.close()
        site.kill()
        site.start()
        replay = connect(vacant_address).replay("t")
        replay.insert(tuple(steps()))
        assert until(lambda: getattr(replay.sample(1).data, "_fields", None)) == Step._fields
    finally:
        site.kill()


@pytest.mark.parametrize(
    "names", [b"\xc1", 1, [1], [["A", ["a"], 1]], [[1, ["a"], [[]]]], [["A", [["a"]], [[]]]], [["A", ["a"], [[None]]]]]
)
def test_names_that_make_no_sense_are_left_out(names):
    assert records.classes_in(names if isinstance(names, bytes) else header.dumps(names)) == {}


def test_names_stay_text():
    classes = records.classes_in(header.dumps([["import os", ["x=1", "class", "fine"], [[]]]]))
    assert repr(classes[None](1, 2, 3)) == "Record(_0=1, _1=2, fine=3)"


def test_a_dataclass_comes_back_as_a_dict(as_value):
    got = as_value([Frozen(Statistics(np.ones(1), 2), 0.5)])
    assert got == [{"obs": {"mean": 1, "count": 2}, "reward": 0.5}] and type(got[0]) is dict


def test_a_dataclass_fits_a_table_of_dicts(as_batches):
    data = as_batches(Frozen(np.ones((1, 3)), [0.5]), {"obs": np.ones((1, 3)), "reward": [2]})
    assert data["reward"].tolist() == [0.5, 2]


def test_records_are_steps_and_observations(client):
    stream = client.replay("t", capacity=8).stream()
    for reward in 0.5, 1:
        stream.add(Frozen(Step(np.ones(3), 1), reward))
    assert client.replay("t").sample(1).data["obs"].obs.shape == (1, 3)
    obs = Frozen(Step(np.ones(3), 1), 0.5)
    batch = tb.NStep(n=1).add(obs, 0, 1.0, obs, False, False, extras=Statistics(np.ones(2)))
    assert (batch["next_obs"]["obs"].reward.tolist(), batch["count"].tolist()) == ([1], [0])


def test_weights_fill_records_in_place(client):
    weights = client.weights("w")
    weights.publish({"net": Step(torch.nn.Linear(1, 1), np.ones(2)), "norm": Statistics(np.ones(2), 3.0)})
    target = {"net": Step(torch.nn.Linear(1, 1), np.zeros(2)), "norm": Statistics(np.zeros(2))}
    weights.subscribe().load_into(target, wait=True)
    assert (target["net"].reward.sum(), target["norm"].mean.sum(), target["norm"].count) == (2, 2, 3)
    weights.publish(Frozen(np.ones(2), 1.0))
    with pytest.raises(tb.Invalid, match="'reward' cannot be set in place"):
        weights.subscribe().load_into(Frozen(np.zeros(2), 0.0), wait=True)


def test_a_dataclass_from_a_collate_function_reaches_the_device(client):
    queue = client.queue("q", capacity=1)
    queue.put(np.ones(2))
    with queue.batches(1, collate=lambda items: Frozen(items[0], 1.0), device="meta") as batches:
        batch = next(batches)
    assert (type(batch), batch.obs.device.type) == (Frozen, "meta")


@pytest.mark.parametrize("make", [dict, Step, Frozen])
def test_a_list_of_steps_is_sliced_as_before_with_one_warning(client, caplog, make):
    replay = client.replay("t", capacity=100)
    with caplog.at_level(logging.WARNING, "tensorbroker"):
        for _ in range(2):
            replay.insert([make(obs=np.ones(4), reward=np.ones(4))] * 3)
        client.replay("other", capacity=100).insert([{"a": np.ones(4)}, {"b": np.ones(4)}])
    assert len(replay) == 8
    assert ["list of 3" in line and "stream()" in line for line in caplog.messages] == [True]


def test_a_list_of_steps_that_cannot_be_sliced_is_called_one(client):
    replay, step = client.replay("t", capacity=100), {"obs": np.ones(4), "reward": 1.0}
    for _ in range(2):
        with pytest.raises(tb.Invalid, match=r"list of steps: stack them into one tree, or add each to a stream\(\)"):
            replay.insert([step, step])
        replay.stream().add(step)
