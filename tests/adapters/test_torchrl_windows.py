"""The TorchRL buffer on tables of windows. `rl.starts` fails if a window's steps do not follow each other."""

import pytest
import torch

import tensorbroker as tb

pytestmark = pytest.mark.system


@pytest.fixture
def table(client):
    return client.replay("t", capacity=1000, length=3, alpha=1.0)


@pytest.fixture
def buffer(rl, table):
    return rl.ReplayBuffer(table, batch_size=16, timeout=0)


def with_ids(steps, ids=None):
    """As a collector gives them. By default the id is the environment's number."""
    return steps.set(("collector", "traj_ids"), steps["observation"][..., 0].long() if ids is None else ids)


def shares(table):
    """Each window's priority as a share of all, in order of time."""
    sample = table.sample(5000)
    found = dict(zip(sample.data["observation"][:, 0, 1].tolist(), sample.probabilities.tolist(), strict=True))
    return [found[time] for time in sorted(found)]


def test_the_windows_are_those_of_a_slice_sampler(rl, buffer):
    sampler = rl.data.SliceSampler(slice_len=3, end_key=("next", "done"), strict_length=True)
    theirs = rl.data.TensorDictReplayBuffer(storage=rl.data.LazyTensorStorage(100), sampler=sampler)
    for start in 0, 4, 8:
        for each in buffer, theirs:
            each.extend(rl.steps(range(start, start + 4), done=[4, 6]))
    firsts = theirs.sample(3000).reshape(1000, 3)["observation"][:, 0, 1]
    assert (
        rl.starts(buffer) == [(0, int(time)) for time in firsts.unique()] == [(0, time) for time in (0, 1, 2, 7, 8, 9)]
    )
    assert buffer.sample().shape == (16, 3) and len(buffer) == buffer.write_count == 12


@pytest.mark.parametrize("way", ["envs first", "time first", "a list", "add", "flattened", "interleaved"])
def test_environments_go_on_from_one_batch_to_the_next(rl, buffer, way):
    for start in 0, 2, 4:
        batch = torch.stack([rl.steps([start, start + 1], env, done=[2] * env) for env in (0, 1)])
        if way == "add":
            for step in batch.unbind(1):
                buffer.add(step)
        elif way == "time first":
            buffer.extend(batch.permute(1, 0).refine_names("time", None))
        elif way in ("flattened", "interleaved"):
            buffer.extend(with_ids(batch if way == "flattened" else batch.permute(1, 0)).reshape(-1))
        else:
            buffer.extend(list(batch) if way == "a list" else batch)
    assert rl.starts(buffer) == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 3)]


def test_workers_batches_may_come_in_any_order(rl, buffer):
    for env, start in (5, 0), (9, 0), (9, 2), (5, 2):
        buffer.extend(with_ids(rl.steps([start, start + 1], env)))
    assert rl.starts(buffer) == [(5, 0), (5, 1), (9, 0), (9, 1)]


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_no_window_crosses_a_reset_or_a_lost_batch(rl, buffer, has_ids, adds):
    for env, start in (0, 0), (0, 6), (1, 9):
        steps = rl.steps(range(start, start + 3), env)
        steps = with_ids(steps, torch.zeros(3, dtype=torch.long)) if has_ids else steps
        for part in steps.split(1 if adds else 3):
            buffer.extend(part)
    assert rl.starts(buffer) == [(0, 0), (0, 6), (1, 9)]


def test_steps_whose_next_is_further_ahead_still_go_on(rl, buffer):
    for start in 0, 2:
        steps = rl.steps([start, start + 1])
        buffer.extend(steps.set(("next", "observation"), steps["observation"] + 3))
    assert rl.starts(buffer) == [(0, 0), (0, 1)]


def test_a_collectors_padding_is_not_stored(rl, buffer):
    split = with_ids(torch.stack([rl.steps(range(4), env) for env in (0, 1)]))
    buffer.extend(split.set(("collector", "mask"), torch.arange(4) < torch.tensor([[4], [3]])))
    buffer.extend(with_ids(rl.steps(range(3, 7), 1), torch.tensor([1, -1, -1, -1])))
    assert (len(buffer), rl.starts(buffer)) == (8, [(0, 0), (0, 1), (1, 0), (1, 1)])


@pytest.mark.parametrize("flattens", [False, True])
def test_a_sample_is_extended_back_as_windows_of_their_own(rl, buffer, flattens):
    buffer.extend(with_ids(rl.steps(range(4))))
    batch = buffer.sample()
    buffer.extend(batch.reshape(-1) if flattens else batch)
    buffer.extend(with_ids(rl.steps([4])))
    assert (len(buffer), rl.starts(buffer)) == (53, [(0, 0), (0, 1), (0, 2)])


def test_a_windows_first_priority_is_the_highest_of_its_steps(rl, table, buffer):
    buffer.extend(rl.steps(range(7), done=[3], td_error=torch.tensor([1.0, 2, 1, 3, 5, 1, 1])))
    assert shares(table) == pytest.approx([0.2, 0.3, 0.5])


@pytest.mark.parametrize(
    ("change", "expected"),
    [(lambda batch: batch, [4, 3]), (lambda batch: batch.reshape(-1), [4, 3]), (lambda batch: batch[:, 1:], [1, 3])],
    ids=["whole", "flattened", "after a burn-in"],
)
def test_an_update_gives_a_window_the_highest_error_of_its_steps(rl, table, buffer, change, expected):
    buffer.extend(rl.steps(range(4)))
    batch = change(buffer.sample(100))
    errors = torch.tensor([4.0, 1, 1, 3])[batch["observation"][..., 1:].long()]
    buffer.update_tensordict_priority(batch.set("td_error", errors))
    assert shares(table) == pytest.approx([error / sum(expected) for error in expected])


def test_an_update_may_have_one_priority_for_each_window(rl, table, buffer):
    buffer.extend(rl.steps(range(4)))
    batch = buffer.sample(100)
    errors = batch["observation"][:, 0, 1] * 2 + 1
    buffer.update_priority(batch["index"], errors)
    assert shares(table) == pytest.approx([0.25, 0.75])
    buffer.update_priority(batch["index"], 4 - errors[:, None])
    assert shares(table) == pytest.approx([0.75, 0.25])


def test_padding_is_masked_for_the_loss_and_for_the_priorities(rl, client):
    buffer = rl.ReplayBuffer(table := client.replay("padded", capacity=1000, length=3, pad=True, alpha=1))
    buffer.extend(rl.steps(range(2), done=[1], action=torch.zeros(2, dtype=torch.long), mission="go"))
    batch, (_, loss, _) = buffer.sample(100), rl.dqn()
    real = batch["collector", "mask"]
    assert torch.equal(real, batch["step_ids"] >= 0) and set(real.sum(1).tolist()) == {1, 2}
    assert (batch[0, 0]["mission"], batch[0, 2]["mission"]) == ("go", "")
    torch.testing.assert_close(loss(batch)["loss"], loss(batch.exclude("mission")[real])["loss"])
    errors = torch.where(real, 3 - 2 * batch["observation"][..., 1], torch.nan)
    buffer.update_tensordict_priority(batch.set("td_error", errors))
    assert shares(table) == pytest.approx([0.75, 0.25])
    buffer.extend(batch)
    assert len(buffer) == 2 + real.sum()


def test_step_ids_update_stored_fields(rl, table, buffer):
    buffer.extend(rl.steps(range(3), state=torch.zeros(3)))
    table.update(buffer.sample(1)["step_ids"], {"state": torch.tensor([[1.0, 2, 3]])})
    assert buffer.sample(1)["state"].tolist() == [[1, 2, 3]]


def test_a_bad_batch_adds_none_of_its_trajectories(rl, buffer):
    with pytest.raises(tb.Invalid, match="where episodes end"):
        buffer.extend(rl.steps(range(3)).exclude(("next", "done")))
    with pytest.raises(tb.Invalid, match="one is inf"):
        buffer.extend(rl.steps(range(3), done=[0], td_error=torch.tensor([1, 1, torch.inf])))
    assert len(buffer) == 0


def test_single_steps_go_on_only_from_the_step_that_led_to_them(rl, buffer):
    for time in 0, 10, 20, 21, 22:
        buffer.extend(rl.steps([time]))
    assert rl.starts(buffer) == [(0, 20)]


@pytest.mark.parametrize("size", [1, 2])
def test_two_collectors_may_number_their_trajectories_alike(rl, buffer, size):
    for start in range(0, 4, size):
        for env in 0, 1:
            buffer.extend(with_ids(rl.steps(range(start, start + size), env), torch.zeros(size, dtype=torch.long)))
    assert rl.starts(buffer) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_the_timeout_bounds_the_wait_for_the_tables_creator(rl, client):
    buffer = rl.ReplayBuffer(client.replay("absent"), timeout=0)
    for call in buffer.__len__, lambda: buffer.extend(rl.steps([0])):
        with pytest.raises(tb.Timeout):
            call()
