"""What the tests of the SB3 adapter share. It imports SB3, so tests get it from the fixture `kit`."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common import buffers, vec_env

from tensorbroker.sb3 import ReplayBuffer

ALGORITHMS = {"DQN": DQN, "SAC": SAC, "TD3": TD3, "DDPG": DDPG}


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


SPACES = {
    "box": spaces.Box(-5, 5, (3,)),
    "float64": spaces.Box(-5, 5, (2, 3), np.float64),
    "discrete": spaces.Discrete(7),
    "multi-discrete": spaces.MultiDiscrete([3, 4, 5]),
    "multi-binary": spaces.MultiBinary(4),
    "binary grid": spaces.MultiBinary([2, 3]),
    "grey": image(36, 36, 1),
    "colour": image(36, 36, 3),
    "channels first": image(3, 36, 36),
    "dict": spaces.Dict(speed=spaces.Box(-5, 5, (2,)), gear=spaces.Discrete(3), camera=image(36, 36, 3)),
    "dict of boxes": spaces.Dict(speed=spaces.Box(-5, 5, (2,)), camera=image(36, 36, 1)),
}


class Noise(gym.Env):
    """Random observations and rewards. Its episodes are short, and some end while others run out of time."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        reward, terminated = self.np_random.normal(scale=10), self.np_random.random() < 0.15
        return self.observation_space.sample(), reward, terminated, self.time == 6, {}


def environments(observations="box", actions="box", count=1, stack=None, normalize=False):
    envs = vec_env.DummyVecEnv([lambda: Noise(SPACES[observations], SPACES[actions])] * count)
    envs = vec_env.VecFrameStack(envs, stack) if stack else envs
    keys = ["speed"] if observations == "dict" else None
    envs = vec_env.VecTransposeImage(envs) if keys and normalize else envs  # SB3 would do it too late.
    return vec_env.VecNormalize(envs, clip_obs=1, clip_reward=0.5, norm_obs_keys=keys) if normalize else envs


def model(envs=None, algorithm="SAC", buffer=None, **options):
    """A tiny model on our buffer, which makes no updates unless it is given `learning_starts`."""
    envs = envs or environments(actions="discrete" if algorithm == "DQN" else "box")
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    defaults = {"buffer_size": 5000, "learning_starts": 10**6, "batch_size": 8, "train_freq": 1, "seed": 0}
    defaults |= {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": buffer, "device": "cpu"}
    return ALGORITHMS[algorithm](policy, envs, policy_kwargs={"net_arch": [4]}, **defaults | options)


def mirror(model):
    """SB3's own buffer, to which every step that the model adds is added too."""
    ours = model.replay_buffer
    kind = buffers.DictReplayBuffer if isinstance(ours.observation_space, spaces.Dict) else buffers.ReplayBuffer
    options = {"handle_timeout_termination": ours.handle_timeout_termination}
    if ours.n_steps > 1:
        kind, options = buffers.NStepReplayBuffer, options | {"n_steps": ours.n_steps, "gamma": ours.gamma}
    own = kind(model.buffer_size, ours.observation_space, ours.action_space, "cpu", ours.n_envs, **options)
    store = model._store_transition

    def store_twice(_, *step):
        before = model._last_obs, model._last_original_obs
        store(own, *step)
        model._last_obs, model._last_original_obs = before
        store(ours, *step)

    model._store_transition = store_twice
    return own


def leaves(samples):
    found = {}
    for name, value in samples._asdict().items():
        parts = value if isinstance(value, dict) else {} if value is None else {None: value}
        found |= {(name, key): tensor for key, tensor in parts.items()}
    return found


def drawn(buffer, env=None, count=1500):
    """The form of a large sample, and its distinct transitions as bytes. A buffer of up to 60 shows all of its own."""
    samples = buffer.sample(count, env)
    tensors = leaves(samples)
    form = type(samples), [(name, each.dtype, each.shape, each.device) for name, each in tensors.items()]
    rows = torch.cat([(each + 0).reshape(count, -1).view(torch.uint8) for each in tensors.values()], dim=1)
    return form, {row.tobytes() for row in rows.numpy()}


def numbered(**options):
    return ReplayBuffer(100_000, spaces.Box(0, np.inf, (1,)), spaces.Discrete(2), "cpu", **options)


def add(buffer, numbers):
    for number in numbers:
        buffer.add(np.array([[number]]), np.array([[number + 1]]), np.array([0]), np.array([1.0]), [False], [{}])
