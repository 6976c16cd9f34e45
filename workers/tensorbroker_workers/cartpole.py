"""CartPole with both velocities hidden, which only a policy with a memory can balance for long."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv

NAMESPACE = "tensorbroker"
ID = f"{NAMESPACE}/CartPoleNoVelocity-v0"
_SHOWN = [0, 2]  # These are the cart's position and the pole's angle.


def register() -> None:
    """The episodes' limit and the threshold are those of CartPole-v1."""
    if ID not in gym.registry:
        whole = gym.spec("CartPole-v1")
        gym.register(ID, _make, max_episode_steps=whole.max_episode_steps, reward_threshold=whole.reward_threshold)


def _make(**arguments: Any) -> gym.Env[Any, Any]:
    whole = CartPoleEnv(**arguments)
    assert isinstance(whole.observation_space, spaces.Box)
    bound = whole.observation_space.high[_SHOWN]
    return gym.wrappers.TransformObservation(whole, lambda obs: obs[_SHOWN], spaces.Box(-bound, bound))
