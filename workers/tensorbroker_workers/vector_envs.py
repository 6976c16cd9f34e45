"""Vectors of environments that keep the agents' rules: they reset on the next step, and share no array with a caller.

An environment's own vector implementation is used only if it declares next-step autoreset, shows it in a short trial,
and has the spaces of the single environment. Otherwise Gymnasium steps single environments in turn, which is slower and
always keeps the rules.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from tensorbroker_workers.errors import Mistake

Envs = VectorEnv[NDArray[Any], NDArray[Any], Any]

TRIAL_STEPS = 200


def in_turn(make_one: Callable[[], gym.Env[Any, Any]], count: int) -> Envs:
    # Gymnasium copies the observations only after all the steps, which is too late if the instances share a buffer.
    return SyncVectorEnv([lambda: gym.wrappers.TransformObservation(make_one(), np.array, None)] * count)


def native(spec: EnvSpec, count: int, observations: spaces.Box, actions: spaces.Space[Any]) -> Envs | None:
    """The vector from the id's vector entry point, or None if the agents can't rely on it."""
    try:
        envs = gym.make_vec(spec, count, vectorization_mode="vector_entry_point")
    except (gym.error.Error, ImportError, TypeError):  # There is none, or it can't take the id's arguments or wrappers.
        return None
    found = envs.num_envs, envs.single_observation_space, envs.single_action_space
    if _declares_next_step(envs) and found == (count, observations, actions):
        checked = _Checked(envs, spec.id)
        if _passes_trial(checked, actions):
            return checked
    envs.close()
    return None


def _declares_next_step(envs: Envs) -> bool:
    if envs.metadata is VectorEnv.metadata:  # ale-py writes its own mode into this dict, which all subclasses inherit.
        return False
    return envs.metadata.get("autoreset_mode") in (AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP.value)


def _passes_trial(envs: Envs, actions: spaces.Space[Any]) -> bool:
    """Plays at random until one step after an episode's end, if one comes soon."""
    choices, ended = batch_space(actions, envs.num_envs), False
    choices.seed(0)
    envs.reset(seed=0)
    try:
        for _ in range(TRIAL_STEPS):
            _, _, terminated, truncated, _ = envs.step(choices.sample())
            if ended:
                break
            ended = (terminated | truncated).any()
    except Mistake:
        return False
    return True


class _Checked(VectorWrapper):
    """Copies every array that passes, and refuses a vector that is seen to reset otherwise than it declares."""

    def __init__(self, envs: Envs, env_id: str) -> None:
        super().__init__(envs)
        self._id = env_id
        self._ended = np.zeros(envs.num_envs, bool)

    def reset(self, **arguments: Any) -> tuple[NDArray[Any], dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        self._ended[:] = False
        return _copy(obs), info

    def step(self, actions: NDArray[Any]) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(actions.copy())
        reward, terminated, truncated = _copy(reward), _copy(terminated, bool), _copy(truncated, bool)
        ended = terminated | truncated
        played_on = (self._ended & (ended | (reward != 0))).any()
        if played_on or "final_obs" in info or "final_observation" in info:
            raise Mistake(
                f"the vector environment of {self._id} declares next-step autoreset, but does not reset in a step of "
                'its own, with no reward; correct its metadata["autoreset_mode"], or remove its vector_entry_point'
            )
        self._ended = ended
        return _copy(obs), reward, terminated, truncated, info


def _copy(values: Any, dtype: type | None = None) -> NDArray[Any]:
    return np.asarray(values, dtype).copy()
