"""The TorchRL buffer on flat tables, beside TorchRL's own where that has a meaning."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, in_thread, until_waiting

pytestmark = pytest.mark.system


@pytest.fixture
def table(client):
    return client.replay("t", capacity=100, alpha=1.0)


@pytest.fixture
def buffer(rl, table):
    return rl.ReplayBuffer(table, batch_size=32)


def times(batch):
    return batch["observation"][..., 1].long()


def priorities(table):
    """Each step's priority as a share of all, in order of time."""
    sample = table.sample(5000)
    shares = dict(zip(times(sample.data).tolist(), sample.probabilities.tolist(), strict=True))
    return [shares[time] for time in sorted(shares)]


@pytest.mark.parametrize("alpha", [0, 0.7])
def test_a_sample_has_the_keys_shapes_and_weights_of_torchrls_own(rl, client, alpha):
    storage = rl.data.LazyTensorStorage(4)
    theirs = rl.data.TensorDictReplayBuffer(storage=storage, batch_size=500)
    if alpha:
        pytest.importorskip("torchrl._torchrl", reason="TorchRL's sum tree is for another torch", exc_type=ImportError)
        theirs = rl.data.TensorDictPrioritizedReplayBuffer(alpha=alpha, beta=0.5, storage=storage, batch_size=500)
    ours = rl.ReplayBuffer(client.replay("t", capacity=4, alpha=alpha), batch_size=500, beta=0.5)
    seen = []
    for buffer in ours, theirs:
        buffer.extend(rl.steps(range(3)))
        buffer.extend(rl.steps(range(3, 5)))
        buffer.add(rl.steps([5])[0])
        batch = buffer.sample()
        buffer.update_tensordict_priority(batch.set("td_error", times(batch)[:, None] ** 2.0))
        batch, info = buffer.sample(return_info=True)
        forms = {key: (value.shape, value.dtype) for key, value in batch.items(True, True)}
        weights = batch.get("priority_weight", torch.ones(500)).double().round(decimals=4).tolist()
        by_time = dict(zip(times(batch).tolist(), weights, strict=True))
        seen.append((len(buffer), buffer.write_count, batch.shape, batch.device, forms, set(info), by_time))
    assert seen[0] == seen[1]


def test_importance_weights_follow_beta_as_it_is_annealed(rl, buffer):
    buffer.extend(rl.steps(range(2), td_error=torch.tensor([1.0, 4.0])))
    buffer.batch_size, batches = 200, iter(buffer)
    for buffer.beta in 0.5, 1:
        batch = next(batches)
        torch.testing.assert_close(batch["priority_weight"], 0.25 ** (buffer.beta * times(batch).float()))


def test_every_batch_dimension_is_of_steps_and_so_is_a_list(rl, buffer, table):
    stack, steps = rl.tensordict.lazy_stack, rl.steps
    buffer.extend(steps(range(6)).reshape(2, 3))
    buffer.extend(stack([steps([6, 8]), steps([7, 9])], -1))
    buffer.extend(list(steps([10, 11])))
    buffer.extend([steps([12]), steps([13, 14])])
    buffer.add(steps([15, 16]))
    buffer.extend([])
    buffer.extend(steps([0])[:0])
    assert times(next(table.scan(100)).data).tolist() == list(range(17))


def test_text_numbers_and_groups_of_agents_reach_a_learner_that_never_wrote(rl, connect, buffer, shm):
    td = rl.tensordict
    steps = rl.steps(range(4), half=torch.arange(4).bfloat16(), graded=torch.arange(4.0, requires_grad=True))
    steps["agents"] = td.TensorDict(seen=torch.arange(4.0)[:, None, None].expand(4, 3, 5), batch_size=[4, 3])
    steps["next", "mission"] = td.NonTensorStack(*(td.NonTensorData(f"go {time}") for time in range(4)))
    steps["worker"] = td.NonTensorStack(*map(td.NonTensorData, range(4)))
    steps["task"] = "the same"
    buffer.extend(steps.reshape(2, 2))
    batch = rl.ReplayBuffer(connect(shm=shm).replay("t")).sample(8)
    buffer.extend(batch)
    assert batch["agents"].batch_size == (8, 3) and list(batch["agents"].keys()) == ["seen"]
    for step, time in zip(batch, times(batch).tolist(), strict=True):
        assert (step["next", "mission"], step["task"]) == (f"go {time}", "the same")
        assert step["worker"] == step["half"] == step["graded"] == step["agents", "seen"].mean() == time
    assert len(buffer) == 12


@pytest.mark.parametrize("length", [None, 2])
def test_a_ragged_field_goes_in_and_comes_out_in_a_lazy_stack(rl, client, length):
    buffer = rl.ReplayBuffer(client.replay("t", capacity=100, length=length, ragged=["next.tokens"]))
    steps = [step.clone().set(("next", "tokens"), torch.arange(time)) for time, step in enumerate(rl.steps(range(4)))]
    buffer.extend(steps)
    buffer.extend(batch := buffer.sample(8))
    for step in [step for window in batch for step in window] if length else batch:
        assert step["next", "tokens"].tolist() == list(range(times(step)))
    assert len(buffer) == 4 + batch.numel()


def test_a_tensorclass_is_taken_and_a_client_of_numpy_still_gives_tensors(rl, connect):
    class Step(rl.tensordict.TensorClass):
        observation: torch.Tensor

    buffer = rl.ReplayBuffer(connect(numpy=True).replay("t", capacity=4, alpha=1))
    buffer.extend(Step(torch.ones(3, 2), batch_size=[3]))
    assert torch.equal(buffer.sample(5)["observation"], torch.ones(5, 2))


def test_a_sample_goes_to_the_device(rl, table, buffer):
    buffer.extend(rl.steps(range(3)))
    with pytest.raises(tb.Invalid, match="device"):
        rl.ReplayBuffer(table, device="nowhere").sample(2)
    assert rl.ReplayBuffer(table, device="cpu").sample(2).device == torch.device("cpu")


def test_steps_bring_their_priorities_and_a_sample_can_be_extended_back(rl, table, buffer):
    buffer.extend(rl.steps(range(2), td_error=torch.tensor([[1.0, 0.5], [0.0, 3.0]])))
    assert priorities(table) == pytest.approx([0.25, 0.75])
    buffer.extend(buffer.sample().set("td_error", torch.ones(32)))
    assert len(buffer) == 34
    assert next(table.scan(1)).data.keys() == {"observation", "next"}


def test_the_priority_key_may_be_nested_data(rl, table):
    buffer = rl.ReplayBuffer(table, priority_key=("next", "reward"))
    buffer.extend(rl.steps(range(2)).set(("next", "reward"), torch.tensor([[1.0], [4.0]])))
    assert priorities(table) == pytest.approx([0.2, 0.8])
    assert ("next", "reward") in buffer.sample(1).keys(True)


def test_a_priority_of_zero_is_still_drawn_and_one_number_serves_for_all(rl, table, buffer):
    buffer.extend(rl.steps(range(2)))
    ids = next(table.scan(2)).ids
    buffer.update_priority(ids, 0)
    buffer.update_priority(int(ids[0]), 3e-8)
    assert priorities(table) == pytest.approx([0.8, 0.2])


def test_keys_that_the_first_steps_lacked_are_dropped_with_a_warning(rl, buffer):
    buffer.extend(rl.steps(range(2)))
    with pytest.warns(UserWarning, match="does not store 'logits'"):
        buffer.extend(rl.steps(range(2), logits=torch.zeros(2)))
    with pytest.warns(UserWarning, match="only some members of a lazy stack have 'logits'"):
        buffer.extend([rl.steps([0])[0], rl.steps([1], logits=torch.zeros(1))[0]])
    assert len(buffer) == 6


def test_bad_input_is_named_and_changes_nothing(rl, table, buffer):
    buffer.extend(good := rl.steps(range(2)))
    batch, td = buffer.sample(), rl.tensordict
    uneven = [step.clone().set("tokens", torch.zeros(time + 1)) for time, step in enumerate(good)]
    for call, message in [
        (lambda: rl.ReplayBuffer("t"), "needs a table"),
        (lambda: rl.ReplayBuffer(table).sample(), "no batch_size"),
        (lambda: buffer.extend(good.to_dict()), "takes a TensorDict, not dict"),
        (lambda: buffer.extend(good[0]), "for one step use add"),
        (lambda: buffer.extend(good.exclude("observation")), "observation.* is missing"),
        (lambda: buffer.extend(good.clone().set("info", td.NonTensorData({}, batch_size=[2]))), "'info' holds dict"),
        (lambda: buffer.extend(uneven), r"ragged=\['tokens'\]"),
        (lambda: buffer.extend(rl.steps(range(2), td_error=torch.tensor([1, torch.nan]))), "one is nan"),
        (lambda: buffer.update_priority(batch["index"], -torch.ones(32)), "not negative"),
        (lambda: buffer.update_priority(batch["index"], torch.ones(31)), r"\(32,\), but the priorities \(31,\)"),
        (lambda: buffer.update_priority(None, 1), "return no indices"),
        (lambda: buffer.update_tensordict_priority(good), 'no "index"'),
        (lambda: buffer.load_state_dict({"_storage": {}}), "not the state of"),
    ]:
        with pytest.raises(tb.Invalid, match=message):
            call()
    with pytest.warns(UserWarning, match="no 'td_error'"):
        buffer.update_tensordict_priority(batch)
    assert (len(buffer), priorities(table)) == (2, [0.5, 0.5])


def test_what_we_lack_says_so(buffer):
    with pytest.raises(AttributeError, match="runs no transforms"):
        buffer.append_transform(abs)
    with pytest.raises(AttributeError, match="with replacement"):
        _ = buffer.sampler
    with pytest.raises(TypeError, match="no positions"):
        buffer[0]


def test_an_empty_buffer_waits_for_a_writer(rl, table, buffer):
    assert (len(buffer), buffer.write_count) == (0, 0)
    with pytest.raises(tb.Timeout):
        rl.ReplayBuffer(table, timeout=0).sample(1)
    waiting = in_thread(buffer.sample)
    until_waiting(table)
    buffer.extend(rl.steps([7]))
    assert times(waiting.result(PATIENCE)).tolist() == [7] * 32


@pytest.mark.parametrize("prefetch", [0, 2])
def test_finish_ends_iteration_and_writing(rl, client, table, prefetch):
    buffer = rl.ReplayBuffer(table, batch_size=4, prefetch=prefetch)
    buffer.extend(rl.steps(range(3)))
    batches = iter(buffer)
    assert next(batches).shape == (4,)
    client.finish()
    assert len(list(batches)) <= prefetch
    with pytest.raises(tb.Finished):
        buffer.extend(rl.steps(range(3)))
    assert (len(buffer), buffer.write_count) == (3, 3)


@pytest.mark.parametrize("shards", [1, 3])
def test_write_count_is_of_all_writers_and_of_evicted_steps(rl, connect, addresses, shards):
    first, second, late = (connect(addresses[:shards]).replay("t", capacity=6) for _ in range(3))
    rl.ReplayBuffer(first).extend(rl.steps(range(500)))
    pickle.loads(pickle.dumps(rl.ReplayBuffer(first))).add(rl.steps([0])[0])
    second.insert(rl.steps(range(20)).to_dict())
    second.flush()
    assert rl.ReplayBuffer(late).write_count == 521


def test_extend_does_not_wait_for_the_rate_limiter(rl, client):
    buffer = rl.ReplayBuffer(client.replay("t", capacity=100, samples_per_insert=1, slack=0))
    for _ in range(2):
        in_thread(buffer.extend, rl.steps(range(10))).result(PATIENCE)
    assert buffer.write_count == 10
    buffer.sample(10)
    assert buffer.write_count == 20


@pytest.mark.parametrize("way", ["state_dict", "dumps"])
def test_a_saved_buffer_has_its_steps_and_never_doubles_them(rl, client, tmp_path, way):
    buffer = rl.ReplayBuffer(client.replay("t", capacity=2, alpha=1))
    buffer.extend(rl.steps(range(5), td_error=torch.tensor([9, 9, 9, 1, 3])))
    torch.save(buffer.state_dict(), tmp_path / "state") if way == "state_dict" else buffer.dumps(tmp_path)

    def load(buffer):
        buffer.load_state_dict(torch.load(tmp_path / "state")) if way == "state_dict" else buffer.loads(tmp_path)

    load(other := rl.ReplayBuffer(table := client.replay("other", capacity=10, alpha=1)))
    with pytest.warns(UserWarning, match="keeps the steps"):
        load(other)
    assert (len(other), other.write_count, priorities(table)) == (2, 5, pytest.approx([0.25, 0.75]))
    other.add(rl.steps([5])[0])
    other.empty(empty_write_count=False)
    assert (len(other), other.write_count) == (0, 6)
    other.empty()
    assert other.write_count == 0
    load(other)
    assert (len(other), other.write_count) == (2, 5)


def test_plain_actors_can_feed_a_torchrl_learner(rl, table, buffer):
    table.insert({"observation": np.ones((3, 2), np.float32), "next": {"reward": np.ones((3, 1))}})
    assert buffer.sample()["next", "reward"].shape == (32, 1)


@pytest.mark.usefixtures("rl")
def test_the_code_in_the_docs_runs(client, monkeypatch):
    monkeypatch.setattr(tb, "connect", lambda: client)
    page, variables = (Path(__file__).parents[2] / "docs/torchrl.md").read_text("utf-8"), {}
    for source in re.findall(r"^```py\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        exec(source, variables)
    assert variables["windows"].write_count == variables["buffer"].write_count == 1000
