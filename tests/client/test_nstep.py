import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import tensorbroker as tb

GAMMA = 0.9


def plain_loop(steps, n):
    """The n-step transitions of one environment's real steps, by the definition."""
    transitions = []
    for start, (obs, action, *_) in enumerate(steps):
        total = 0.0
        for count, (_, _, reward, next_obs, terminated, truncated) in enumerate(steps[start : start + n], 1):
            total += GAMMA ** (count - 1) * reward
            if terminated or truncated or count == n:
                transitions.append((obs, action, total, next_obs, 0.0 if terminated else GAMMA**count))
                break
    return transitions


class Recorded(gym.Wrapper):
    """Keeps the real steps of one environment, beneath any autoreset, and pays a different reward at each."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        next_obs, _, terminated, truncated, info = self.env.step(action)
        reward = float(self.np_random.normal())
        self.steps.append((self.obs, action, reward, next_obs, terminated, truncated))
        self.obs = next_obs
        return next_obs, reward, terminated, truncated, info


def cartpole():
    return Recorded(gym.make("CartPole-v1", max_episode_steps=18))  # random play both falls and runs out of time


def join(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def assert_matches(batch, steps, n):
    columns = zip(*plain_loop(steps, n), strict=True)
    for name, column in zip(["obs", "action", "reward", "next_obs", "discount"], columns, strict=True):
        np.testing.assert_allclose(batch[name], column, rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("n", [1, 3, 25])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_vector_environments_match_a_plain_loop(mode, n):
    # copy=False: the environments write every observation into the same buffer.
    envs = gym.vector.SyncVectorEnv([cartpole] * 4, autoreset_mode=mode, copy=False)
    envs.action_space.seed(0)
    nstep = tb.NStep(n=n, gamma=GAMMA, num_envs=4, autoreset=mode)
    obs, batches = envs.reset(seed=0)[0].copy(), []
    for _ in range(200):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        extras = {"env": np.arange(4)}
        batches.append(
            nstep.add(obs, action, reward, next_obs, terminated, truncated, extras, final_obs=info.get("final_obs"))
        )
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            next_obs, _ = envs.reset(options={"reset_mask": terminated | truncated})
        obs[:] = next_obs

    batch = join(batches)
    for index, env in enumerate(envs.envs):
        assert {step[4:] for step in env.steps} >= {(True, False), (False, True)}
        assert_matches({name: column[batch["env"] == index] for name, column in batch.items()}, env.steps, n)


@pytest.mark.parametrize("autoreset", [None, "next_step"])
def test_a_single_environment_matches_a_plain_loop(autoreset):
    recorded = cartpole()
    env = gym.wrappers.Autoreset(recorded) if autoreset else recorded
    env.action_space.seed(0)
    nstep = tb.NStep(n=3, gamma=GAMMA, autoreset=autoreset)
    obs, batches = env.reset(seed=0)[0], []
    for _ in range(200):
        action = int(env.action_space.sample())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        batches.append(nstep.add(obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if (terminated or truncated) and not autoreset else next_obs
    assert_matches(join(batches), recorded.steps, 3)


def count_to(length, nstep, *, terminated, truncated):
    """An episode whose observations are 0, 1, 2, ... and whose rewards are all 1."""
    last = length - 1
    return join([nstep.add(t, 0, 1.0, t + 1, terminated and t == last, truncated and t == last) for t in range(length)])


@pytest.mark.parametrize("truncated", [False, True])
def test_termination_gives_discount_zero_to_the_last_n_steps(truncated):
    batch = count_to(5, tb.NStep(n=3, gamma=0.5), terminated=True, truncated=truncated)
    assert batch["obs"].tolist() == [0, 1, 2, 3, 4]
    assert batch["reward"].tolist() == [1.75, 1.75, 1.75, 1.5, 1]
    assert batch["discount"].tolist() == [0.125, 0.125, 0, 0, 0]


def test_truncation_bootstraps_from_the_final_observation():
    batch = count_to(5, tb.NStep(n=3, gamma=0.5), terminated=False, truncated=True)
    assert batch["next_obs"].tolist() == [3, 4, 5, 5, 5]
    assert batch["discount"].tolist() == [0.125, 0.125, 0.125, 0.25, 0.5]


def test_same_step_takes_final_observations_in_next_obs_too():
    nstep = tb.NStep(n=2, num_envs=1, autoreset="same_step")
    assert nstep.add([0], [0], [1], [1], [False], [True])["next_obs"].tolist() == [1]
    assert nstep.add([7], [0], [1], [8], [True], [False])["obs"].tolist() == [7]


def test_final_obs_fills_in_structured_observations_and_leaves_the_callers_alone():
    envs = gym.make_vec("Blackjack-v1", 3, vector_kwargs={"autoreset_mode": AutoresetMode.SAME_STEP})
    obs, _ = envs.reset(seed=0)
    stick = np.zeros(3, int)
    next_obs, reward, terminated, truncated, info = envs.step(stick)
    before = np.array(next_obs)
    nstep = tb.NStep(num_envs=3, autoreset="same_step")
    batch = nstep.add(obs, stick, reward, next_obs, terminated, truncated, final_obs=info["final_obs"])
    assert isinstance(batch["next_obs"], tuple)
    assert list(zip(*batch["next_obs"], strict=True)) == list(info["final_obs"])
    np.testing.assert_array_equal(next_obs, before)


def test_extras_come_from_the_first_step_and_next_extras_from_the_last():
    nstep = tb.NStep(n=3)
    batch = join([nstep.add(t, 0, 0, t + 1, t == 3, False, {"q": 10 * t}, {"v": 10 * t + 10}) for t in range(4)])
    assert batch["q"].tolist() == [0, 10, 20, 30]
    assert batch["v"].tolist() == [30, 40, 40, 40]


def test_trees_keep_their_shape_and_dtypes_even_with_no_transition():
    obs = {"image": np.ones((2, 4, 4), np.uint8), "parts": (np.ones(2, bool), np.ones((2, 3), np.float16))}
    nstep = tb.NStep(n=2, num_envs=2)
    for rows in (0, 2):
        batch = nstep.add(obs, np.ones((2, 5), np.float32), [1, 1], obs, [False] * 2, [False] * 2)
        for tree in (batch["obs"], batch["next_obs"]):
            leaves = [tree["image"], *tree["parts"]]
            assert [leaf.shape for leaf in leaves] == [(rows, 4, 4), (rows,), (rows, 3)]
            assert [leaf.dtype for leaf in leaves] == [np.uint8, bool, np.float16]
        assert batch["action"].shape == (rows, 5)
        assert batch["reward"].dtype == batch["discount"].dtype == np.float32


@pytest.mark.parametrize("n", [1, 2])
def test_a_batch_shares_no_memory_with_the_caller_or_with_later_batches(n):
    nstep, obs, next_obs, batches = tb.NStep(n=n), np.zeros(3), np.zeros(3), []
    for t in range(6):
        obs[:], next_obs[:] = t, t + 1
        batches.append(nstep.add(obs, 0, 0, next_obs, False, False))
    obs[:] = next_obs[:] = -1
    assert join(batches)["obs"][:, 0].tolist() == list(range(7 - n))
    assert join(batches)["next_obs"][:, 0].tolist() == list(range(n, 7))


def test_torch_tensors_are_taken_with_or_without_a_gradient():
    value = torch.ones(2, requires_grad=True) * 3
    no = torch.zeros(2, dtype=torch.bool)
    batch = tb.NStep(n=1, num_envs=2).add(torch.eye(2), torch.arange(2), value, torch.eye(2), no, no, {"v": value})
    assert batch["v"].tolist() == batch["reward"].tolist() == [3, 3]


def test_an_infinite_reward_stays_in_its_episode():
    nstep = tb.NStep(n=3, gamma=0.5)
    nstep.add(0, 0, np.inf, 1, True, False)
    assert count_to(3, nstep, terminated=True, truncated=False)["reward"].tolist() == [1.75, 1.5, 1]


def test_batches_go_straight_into_a_table(client):
    replay, nstep = client.replay("experience", capacity=100), tb.NStep(n=3)
    for t in range(5):
        replay.insert(nstep.add(np.float32([t, t]), 0, 1.0, np.float32([t + 1, t + 1]), False, False))
    replay.flush()
    data = replay.sample(16).data
    assert len(replay) == 3
    np.testing.assert_array_equal(data["next_obs"], data["obs"] + 3)


@pytest.mark.parametrize(
    "options", [{"n": 0}, {"n": 1.5}, {"gamma": 1.1}, {"gamma": np.nan}, {"num_envs": 0}, {"autoreset": "never"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(tb.Invalid, match=f"^{next(iter(options))} must"):
        tb.NStep(**options)


GOOD = {
    "obs": {"x": np.zeros((2, 3))},
    "action": [0, 1],
    "reward": [1.0, 1.0],
    "next_obs": {"x": np.ones((2, 3))},
    "terminated": [False, False],
    "truncated": [False, False],
    "extras": {"q": [0.0, 0.0]},
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": {"x": np.zeros((3, 3))}}, r"obs\['x'\] has shape \(3, 3\).*num_envs=2"),
        ({"obs": {"x": np.zeros((2, 1))}}, r"obs\['x'\] is float64 of shape \(1,\).*float64 of shape \(3,\)"),
        ({"next_obs": {"y": np.zeros((2, 3))}}, r"next_obs\['y'\] is .* it was absent"),
        ({"action": [0.5, 1.0]}, "action is float64.*int64"),
        ({"action": ["left", "right"]}, "action is text, but at the first step it was int64"),
        ({"action": [[0], [0, 1]]}, "action must hold .* can't be made a NumPy array"),
        ({"reward": 1.0}, r"reward has shape \(\)"),
        ({"reward": np.ones((2, 2))}, "reward must be one number per environment"),
        ({"reward": [1j, 1]}, "reward must be real numbers"),
        ({"terminated": np.ones((2, 2))}, "terminated must be one flag per environment"),
        ({"truncated": None}, "truncated must hold numbers"),
        ({"extras": None}, "q is absent"),
        ({"extras": [0.0, 0.0]}, "extras must be a dict"),
        ({"extras": {"reward": [0, 0]}}, "extras has 'reward', which is already a field"),
        ({"next_extras": {"q": [0.0, 0.0]}}, "next_extras has 'q', which is already a field"),
        ({"extras": None, "next_extras": {"q": [0.0, 0.0]}}, "q has moved"),
        ({"final_obs": [None]}, "final_obs must be an array with an entry for each"),
        ({"final_obs": [None, None], "truncated": [False, True]}, r"no next_obs\['x'\] .* for environment 1"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(change, message):
    nstep = tb.NStep(n=2, gamma=0.5, num_envs=2, autoreset="same_step")
    nstep.add(**GOOD)
    with pytest.raises(tb.Invalid, match=message):
        nstep.add(**GOOD | change)
    assert nstep.add(**GOOD)["reward"].tolist() == [1.5, 1.5]


def test_a_vector_without_num_envs_is_refused():
    with pytest.raises(tb.Invalid, match="num_envs=None"):
        tb.NStep().add(**GOOD)


def test_final_obs_is_refused_outside_same_step():
    with pytest.raises(tb.Invalid, match="same_step"):
        tb.NStep(num_envs=2).add(**GOOD, final_obs=[None, None])


@pytest.mark.parametrize("text", [tuple, list, np.array, lambda words: np.array(words, object)])
def test_text_follows_its_steps_into_a_table(client, text):
    nstep, replay = tb.NStep(n=2, num_envs=2, autoreset="same_step"), client.replay("t", capacity=8)
    first, second, third = ({"mission": text([f"a{'!' * time}", f"é{time}"])} for time in range(3))
    replay.insert(nstep.add(first, text(["go", "stay"]), [0, 0], second, [0, 0], [0, 0]))
    final_obs = [{"mission": "a long last one"}, None]
    replay.insert(nstep.add(second, text(["a", "b"]), [0, 0], third, [1, 0], [0, 0], final_obs=final_obs))
    data = next(replay.scan(8)).data
    assert (data["obs"]["mission"], data["action"]) == (["a", "a!", "é0"], ["go", "a", "stay"])
    assert data["next_obs"]["mission"] == ["a long last one", "a long last one", "é2"]


def test_a_single_environment_has_text_and_bytes_too():
    batch = tb.NStep(n=1).add(("go", 3), b"\0", 1.0, ("", 4), False, False)
    assert (batch["obs"][0].tolist(), batch["action"].tolist(), batch["next_obs"][0].tolist()) == (
        ["go"],
        [b"\0"],
        [""],
    )


@pytest.mark.parametrize("envs", [(), (1,), (3,)])
def test_rewards_and_flags_may_have_a_last_axis_of_one(envs):
    nstep, obs = tb.NStep(n=2, gamma=0.5, num_envs=envs[0] if envs else None), np.zeros(envs)
    nstep.add(obs, obs, np.ones((*envs, 1)), obs, np.zeros((*envs, 1)), np.zeros(envs))
    batch = nstep.add(obs, obs, np.ones(envs), obs, np.ones((*envs, 1), bool), np.zeros((*envs, 1), bool))
    assert (batch["reward"].tolist(), batch["discount"].tolist()) == ([1.5, 1] * obs.size, [0, 0] * obs.size)


def test_each_part_of_a_vector_reward_is_summed_as_if_alone():
    rng = np.random.default_rng(0)
    whole, *parts = (tb.NStep(n=3, gamma=0.9, num_envs=3) for _ in range(4))
    for _ in range(40):
        obs, reward, flags = np.zeros(3), rng.random((3, 3)), rng.random((2, 3)) < 0.1
        alone = [
            part.add(obs, obs, column, obs, *flags)["reward"] for part, column in zip(parts, reward.T, strict=True)
        ]
        assert np.array_equal(whole.add(obs, obs, reward, obs, *flags)["reward"], np.stack(alone, axis=1))


def test_later_steps_take_the_dtypes_of_the_first():
    nstep = tb.NStep(n=1)
    nstep.add(np.uint8([1]), np.float32([0]), 0, np.uint8([2]), False, False)
    batch = nstep.add([2], np.array([0.1]), 0.5, [3.0], False, False)
    assert [batch[key].dtype for key in ("obs", "action", "next_obs")] == [np.uint8, np.float32, np.uint8]
    assert (batch["action"][0, 0], batch["reward"][0]) == (np.float32(0.1), 0.5)
    with pytest.raises(tb.Invalid, match=r"obs is int64 .* 256 does not fit uint8; .*like="):
        nstep.add([256], [0], 0, [3], False, False)
