"""The SB3 buffer gives what SB3's own gives, and models can share it."""

import copy
import pickle

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, in_thread, run_script, stats_of, until_waiting

pytestmark = pytest.mark.system

FLAT = ["box", "float64", "discrete", "multi-discrete", "multi-binary", "binary grid"]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("observations", [*FLAT, "colour", "dict"])
def test_samples_are_those_of_sb3s_own_buffer(kit, observations, count):
    model = kit.model(kit.environments(observations, count=count), buffer_size=30)
    own = kit.mirror(model)
    model.learn(48)
    assert kit.drawn(model.replay_buffer) == kit.drawn(own)


@pytest.mark.parametrize("actions", FLAT[:-1])
def test_actions_are_cast_and_shaped_as_sb3_does(kit, actions):
    both = [
        kind(10, kit.SPACES["box"], kit.SPACES[actions], "cpu", 2)
        for kind in (kit.ReplayBuffer, kit.buffers.ReplayBuffer)
    ]
    action = np.array([kit.SPACES[actions].sample() for _ in range(2)])
    for buffer in both:
        buffer.add(np.ones((2, 3)), np.ones(3), action, 1, [True, False], [{}, {}])
    assert kit.drawn(both[0]) == kit.drawn(both[1])


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("observations", ["box", "dict"])
def test_samples_are_normalized_by_the_statistics_of_the_moment(kit, observations, timeouts):
    envs = kit.environments(observations, count=2, normalize=True)
    model = kit.model(envs, buffer={"handle_timeout_termination": timeouts})
    own = kit.mirror(model)
    for _ in range(2):
        model.learn(24)
        assert kit.drawn(model.replay_buffer, envs) == kit.drawn(own, envs) != kit.drawn(own)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("count", "n_steps"), [(1, 2), (3, 3), (2, 9)])
def test_n_step_samples_are_those_of_sb3s_own_buffer(kit, count, n_steps, normalize):
    envs = kit.environments(count=count, normalize=normalize)
    model = kit.model(envs, buffer={"n_steps": n_steps, "gamma": 0.9})
    own, env = kit.mirror(model), model.get_vec_normalize_env()
    model.learn(24).learn(24)
    (form, ours), expected = kit.drawn(model.replay_buffer, env), kit.drawn(own, env)
    assert form == expected[0]
    assert ours <= expected[1] and len(ours) >= 48 - count * (n_steps - 1)
    assert model.replay_buffer.size() == own.size()
    saved = pickle.dumps(model.replay_buffer)
    model.replay_buffer.reset()
    assert kit.drawn(pickle.loads(saved), env) == expected


def test_n_steps_work_with_dict_observations(kit):
    box = kit.spaces.Box(0, 99, (1,))
    buffer = kit.ReplayBuffer(10, kit.spaces.Dict(t=box), box, "cpu", n_steps=2, gamma=0.5)
    for time in range(3):
        buffer.add({"t": [time]}, {"t": [time + 1]}, [0], [time + 1], [time == 2], [{}])
    s = buffer.sample(200)
    columns = s.observations["t"], s.next_observations["t"], s.rewards, s.discounts, s.dones
    rows = set(map(tuple, np.hstack(columns).tolist()))
    assert rows == {(0, 2, 2, 0.25, 0), (1, 3, 3.5, 0.25, 1), (2, 3, 3, 0.5, 1)}


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_sample_right_after_the_first_add_has_that_step(kit, n_steps):
    model = kit.model(buffer={"n_steps": n_steps})
    own = kit.mirror(model)
    for _ in range(2):
        model.learn(1)
        assert kit.drawn(model.replay_buffer) == kit.drawn(own)
        model.replay_buffer.reset()
        own.reset()


@pytest.mark.parametrize(
    ("observations", "stack", "frames"),
    [
        ("grey", 4, {"obs": 2, "next_obs": 2}),
        ("colour", 3, {"obs": 2, "next_obs": 2}),
        ("channels first", 2, {"obs": 2, "next_obs": 2}),
        ("dict of boxes", 4, {"obs.camera": 2, "next_obs.camera": 2}),
    ],
)
def test_each_frame_of_a_stack_is_stored_once(kit, client, caplog, observations, stack, frames):
    model = kit.model(kit.environments(observations, count=2, stack=stack))
    own = kit.mirror(model)
    model.learn(40)
    assert kit.drawn(model.replay_buffer) == kit.drawn(own)
    model.learn(200).replay_buffer.size()
    table = client.replay("experience")
    assert table.settings["frames"] == frames
    assert len(pickle.dumps(model.replay_buffer)) < stats_of(table)["raw_bytes"] / stack / 1.2
    assert not caplog.records


@pytest.mark.parametrize(
    ("shape", "dtype", "dimensions"),
    [
        ((84, 84), "uint8", 2),
        ((84, 84, 4), "uint8", 3),
        ((4, 40, 40, 3), "uint8", 3),
        ((4, 40, 40), "float32", 2),
        ((32, 8, 8), "uint8", 3),
        ((5, 5), "float32", None),
        ((4000,), "float32", None),
    ],
)
def test_frames_follow_the_shape_of_an_observation(kit, client, shape, dtype, dimensions):
    space = kit.spaces.Box(0, 255, shape, dtype)
    buffer, obs = kit.ReplayBuffer(10, space, kit.SPACES["discrete"], "cpu"), space.sample()
    buffer.add(obs, obs, [0], [0], [False], [{}])
    assert (buffer.sample(2).observations.numpy() == obs).all()
    assert client.replay("experience").settings["frames"] == (
        dimensions and {"obs": dimensions, "next_obs": dimensions}
    )


@pytest.mark.parametrize("algorithm", ["DQN", "SAC", "TD3", "DDPG"])
@pytest.mark.parametrize(("observations", "n_steps"), [("box", 3), ("dict", 1)])
def test_each_algorithm_trains_from_its_first_step(kit, algorithm, observations, n_steps):
    envs = kit.environments(observations, "discrete" if algorithm == "DQN" else "box", count=2)
    model = kit.model(envs, algorithm, {"n_steps": n_steps}, learning_starts=0)
    before = model.policy.parameters_to_vector()
    after = model.learn(12).policy.parameters_to_vector()
    assert np.isfinite(after).all() and (after != before).any()
    assert model.replay_buffer.size() == 6


def test_size_pos_and_full_follow_sb3s_own(kit):
    model = kit.model(kit.environments(count=3), buffer_size=14)
    ours, own = model.replay_buffer, kit.mirror(model)
    for step in range(12):
        assert (ours.size(), ours.pos, ours.full, ours.buffer_size) == (own.size(), own.pos, own.full, own.buffer_size)
        model.learn(3)
        if step == 9:
            ours.reset()
            own.reset()
    with pytest.raises(AttributeError, match=r"call reset\(\)"):
        ours.pos = 0
    with pytest.raises(AttributeError, match="are in the broker"):
        _ = ours.rewards


def test_a_second_learn_with_optimize_memory_usage_keeps_every_transition(kit):
    model = kit.model(optimize_memory_usage=True)
    own = kit.mirror(model)
    model.learn(10)
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(10)
    assert kit.drawn(model.replay_buffer) == kit.drawn(own)
    with pytest.raises(AttributeError, match="are in the broker"):
        model.replay_buffer.dones[0]


def test_samples_go_to_the_device_that_the_buffer_has_now(kit):
    buffer = kit.model(kit.environments("dict")).learn(5).replay_buffer
    buffer.device = kit.torch.device("meta")
    assert {tensor.device.type for tensor in kit.leaves(buffer.sample(4)).values()} == {"meta"}


def test_batches_that_are_drawn_ahead_are_distinct_and_never_far_behind(kit):
    buffer = kit.numbered()
    kit.add(buffer, range(2000))
    batches = [buffer.sample(size).observations for size in [64] * 40 + [5, 64]]
    assert [len(batch) for batch in batches] == [64] * 40 + [5, 64]
    assert len({batch.numpy().tobytes() for batch in batches}) == 42
    assert len(kit.torch.cat(batches).unique()) > 1300
    kit.add(buffer, range(2000, 4000))
    assert buffer.sample(64).observations.max() >= 2000
    buffer.reset()
    kit.add(buffer, [7])
    assert buffer.sample(64).observations.unique().tolist() == [7]


def test_a_sample_of_an_empty_table_waits_for_an_actor(kit, client):
    waiting = in_thread(kit.numbered().sample, 2)
    until_waiting(client.replay("experience"))
    kit.add(actor := kit.numbered(), [5])
    assert waiting.result(PATIENCE).observations.tolist() == [[5], [5]]
    assert actor.size() == 1


def test_a_table_that_was_made_with_a_seed_repeats_a_run(kit, client):
    def run(name):
        len(client.replay(name, capacity=5000, seed=1))
        model = kit.model(algorithm="DQN", buffer={"name": name}, learning_starts=980)
        model.env.envs[0].observation_space.seed(0)
        return model.learn(1100).policy.parameters_to_vector()

    assert (run("first") == run("second")).all()


def test_models_share_a_table_by_name_and_hear_of_it_if_they_passed_none(kit, caplog):
    assert kit.model(buffer_size=50).learn(6).replay_buffer.size() == 6
    named = kit.model(kit.environments(count=4), buffer={"name": "experience"}, buffer_size=50)
    assert named.learn(8).replay_buffer.size() == 14 // 4
    assert kit.model(buffer={"name": "apart"}).learn(5).replay_buffer.size() == 5
    assert not caplog.records
    assert kit.model(buffer_size=50).learn(1).replay_buffer.size() == 15
    assert "already holds 14 transitions" in caplog.text


@pytest.mark.parametrize(
    ("observations", "options", "cause"),
    [
        ("box", {"buffer_size": 99}, "capacity"),
        ("float64", {}, "obs"),
        ("colour", {}, "frames"),
        ("box", {"buffer": {"n_steps": 2}}, "steps"),
    ],
)
def test_a_table_of_another_kind_is_refused_with_a_remedy_that_works(kit, observations, options, cause):
    first = kit.model().learn(5).replay_buffer
    assert first.size() == 5
    second = kit.model(kit.environments(observations), **options)
    for _ in range(2):
        with pytest.raises(tb.Invalid, match=rf"{cause}.*another name.*reset\(\)"):
            second.learn(3)
    assert first.size() == 5
    second.replay_buffer.reset()
    assert second.learn(3).replay_buffer.size() == 3


@pytest.mark.parametrize("size", [10, 2000])
def test_a_finished_run_raises_until_the_namespace_is_reset(kit, client, size):
    buffer = kit.numbered()
    kit.add(buffer, range(size))
    buffer.sample(4)
    client.finish()
    with pytest.raises(tb.Finished, match="reset"):
        for _ in range(100):
            buffer.sample(4)
    with pytest.raises(tb.Finished, match="reset"):
        kit.add(buffer, [0])
        buffer.sample(4)
    client.reset()
    assert buffer.size() == 0
    kit.add(buffer, [7])
    assert buffer.sample(2).observations.tolist() == [[7], [7]]


def test_a_copy_shares_the_table_and_adds_nothing_to_it(kit):
    model = kit.model(buffer={"name": "t"}).learn(10)
    assert model.replay_buffer.size() == 10
    assert copy.deepcopy(model).learn(5).replay_buffer.size() == 15
    assert copy.copy(model.replay_buffer).size() == model.replay_buffer.size() == 15


def test_shards_hold_a_buffer(kit, addresses, connect, tmp_path):
    model = kit.model(kit.environments("dict", count=2), buffer={"address": addresses})
    own = kit.mirror(model)
    model.learn(40).save_replay_buffer(tmp_path / "buffer")
    model.learn(1200)
    assert model.replay_buffer.sample(8).actions.shape == (8, 3)
    model.load_replay_buffer(tmp_path / "buffer")
    own.pos = 20
    assert kit.drawn(model.replay_buffer) == kit.drawn(own)
    connect(addresses).reset()


def test_bad_arguments_are_refused_by_name(kit, client):
    bad = {"name": client.replay("t"), "address": client, "namespace": "", "n_steps": 0, "gamma": 1.5}
    for name, value in bad.items():
        with pytest.raises(tb.Invalid, match=f"^{name} must be"):
            kit.numbered(**{name: value})
    with pytest.raises(tb.Invalid, match=r"^batch_size must be"):
        kit.numbered().sample(0)


def test_a_step_that_does_not_fit_is_refused_and_leaves_nothing(kit):
    buffer = kit.numbered(n_steps=2)
    with pytest.raises(tb.Invalid, match="'next_obs' does not fit"):
        buffer.add([[0]], [[1, 2]], [0], [0], [False], [{}])
    assert buffer.size() == 0


def test_the_package_does_not_import_sb3():
    script = "import sys, tensorbroker as tb; tb.connect; print('stable_baselines3' in sys.modules)"
    assert run_script(script).stdout == "False\n"
