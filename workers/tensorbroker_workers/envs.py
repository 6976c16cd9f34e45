"""Gymnasium environments, in the one form that the agents handle.

An observation is one array, the actions are 0 to n - 1, every episode ends, and an environment that has ended resets
on its next step, which is no transition.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from tensorbroker_workers.errors import Mistake

Envs = VectorEnv[NDArray[Any], NDArray[Any], Any]

MAX_EPISODE_STEPS = 10_000  # for an environment with no limit of its own, where a greedy policy may circle for ever


@dataclass(frozen=True)
class Env:
    """What the agents know of an environment, and the way to make copies of it."""

    id: str
    observations: spaces.Box
    actions: int
    threshold: float | None
    """The return at which Gymnasium counts it as solved."""
    adapted: bool
    """Whether it needs wrappers, which rules out a vector implementation of its own."""

    def make(self, count: int) -> Envs:
        if self.adapted:
            return SyncVectorEnv([lambda: _adapt(gym.make(self.id))] * count)
        return gym.make_vec(self.id, count)


def find(env_id: str) -> Env:
    """Looks an environment up, and refuses one that the agents can't play."""
    try:
        original = gym.make(env_id)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise Mistake(f"can't make {env_id}: {' '.join(str(error).split())}") from None
    with contextlib.closing(original):
        env = _adapt(original)
    assert isinstance(env.observation_space, spaces.Box) and isinstance(env.action_space, spaces.Discrete)
    threshold = original.spec.reward_threshold if original.spec else None
    return Env(env_id, env.observation_space, int(env.action_space.n), threshold, adapted=env is not original)


def _adapt(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    assert env.spec is not None
    name, limit = env.spec.id, env.spec.max_episode_steps
    env = _flatten_observations(_number_actions(env, name), name)
    return env if limit else gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)


def _number_actions(env: gym.Env[Any, Any], name: str) -> gym.Env[Any, Any]:
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        if space.start == 0:
            return env
        return gym.wrappers.TransformAction(env, lambda action: space.start + action, spaces.Discrete(int(space.n)))
    if isinstance(space, spaces.MultiDiscrete):  # one action for each combination
        sizes = space.nvec.ravel().tolist()

        def combination(action: Any) -> NDArray[Any]:
            return np.asarray(space.start + np.reshape(np.unravel_index(action, sizes), space.shape), space.dtype)

        return gym.wrappers.TransformAction(env, combination, spaces.Discrete(math.prod(sizes)))
    kind = "continuous" if isinstance(space, spaces.Box) else type(space).__name__
    raise Mistake(f"{name} has {kind} actions, and these agents need Discrete or MultiDiscrete ones")


def _flatten_observations(env: gym.Env[Any, Any], name: str) -> gym.Env[Any, Any]:
    space = env.observation_space
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        return env
    if not space.is_np_flattenable:
        raise Mistake(f"{name} has observations of varying size, which these agents can't take")
    return gym.wrappers.FlattenObservation(env)  # Discrete parts become one-hot
