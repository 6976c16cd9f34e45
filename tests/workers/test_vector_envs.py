"""Whatever an id's vector entry point does, the agents see the steps of a single environment, or a refusal."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from tensorbroker_workers import envs, vector_envs
from tensorbroker_workers.errors import Mistake


class Counter(gym.Env):
    """Counts to three, and pays only for the last step, or for each."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, pay=0.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0 if self.count == 3 else self.pay, self.count == 3, False, {}


class Counters(VectorEnv):
    """Writes each step into the same arrays, has integers for flags, and scribbles on the actions."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs, max_episode_steps, pay=0.0, *, resets, declares):
        self.num_envs, self.pay, self.resets = num_envs, pay, resets
        if declares:
            self.metadata = {"autoreset_mode": declares}
        self.obs, self.reward = np.zeros((num_envs, 1), np.float32), np.zeros(num_envs)
        self.terminated, self.truncated = np.zeros((2, num_envs), int)

    def reset(self, *, seed=None, options=None):
        self.obs[:] = self.terminated[:] = 0
        return self.obs, {}

    def step(self, actions):
        actions[:] = -1
        if self.resets is AutoresetMode.NEXT_STEP and self.terminated.all():
            self.obs[:] = self.reward[:] = self.terminated[:] = 0
        else:
            self.obs += 1
            self.terminated[:] = self.obs[:, 0] >= 3
            self.reward[:] = np.where(self.terminated, 1, self.pay)
            if self.resets is AutoresetMode.SAME_STEP:
                self.obs[self.terminated == 1] = 0
        return self.obs, self.reward, self.terminated, self.truncated, {}


@pytest.fixture
def find():
    def registered(vector, single=Counter, **kwargs):
        gym.register("Counter-v0", single, vector_entry_point=vector, max_episode_steps=9, kwargs=kwargs)
        return envs.find("Counter-v0")

    yield registered
    del gym.registry["Counter-v0"]


def assert_counts(vector, pay=0.0):
    actions = np.ones(2, int)
    first, _ = vector.reset(seed=0)
    obs, reward, terminated, _, _ = zip(*(vector.step(actions) for _ in range(8)), strict=True)
    assert np.array([first, *obs])[:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert np.array(reward)[:, 0].tolist() == [pay, pay, 1, 0] * 2
    assert (~np.array(terminated))[:, 0].tolist() == [True, True, False, True] * 2
    assert actions.tolist() == [1, 1]


def test_a_next_step_vector_is_used_and_its_arrays_are_copied(find):
    vector = find(partial(Counters, resets=AutoresetMode.NEXT_STEP, declares=AutoresetMode.NEXT_STEP)).make(2)
    assert isinstance(vector.unwrapped, Counters)
    assert_counts(vector)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("declared", [True, False])
def test_a_vector_that_resets_otherwise_is_not_used(find, monkeypatch, mode, declared):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # as ale-py leaves it
    assert_counts(find(partial(Counters, resets=mode, declares=mode if declared else None)).make(2))


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_a_false_declaration_is_found_in_the_trial_or_refused_later(find, monkeypatch, mode):
    env = find(partial(Counters, resets=mode, declares=AutoresetMode.NEXT_STEP), pay=0.5)
    assert_counts(env.make(2), pay=0.5)
    monkeypatch.setattr(vector_envs, "TRIAL_STEPS", 1)
    with pytest.raises(Mistake, match="Counter-v0 declares next-step autoreset"):
        assert_counts(env.make(2), pay=0.5)


def test_a_final_observation_gives_a_false_declaration_away(find):
    def mislabelled(num_envs, **_):
        vector = SyncVectorEnv([Counter] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
        vector.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        return vector

    assert_counts(find(mislabelled).make(2))


def test_a_vector_of_another_size_is_not_used(find):
    assert find(lambda **_: SyncVectorEnv([Counter] * 5)).make(2).num_envs == 2


def test_single_environments_may_share_one_array(find):
    buffer = np.zeros(1, np.float32)

    class Echo(Counter):
        def step(self, action):
            buffer[:] = action
            return buffer, 0.0, False, False, {}

    vector = find(None, Echo).make(2)
    vector.reset()
    assert vector.step(np.arange(2))[0].tolist() == [[0], [1]]
