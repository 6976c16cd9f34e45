"""Gymnasium environments, in the one form that the agents handle.

An observation is one vector or one image, the actions are 0 to n - 1, every episode ends, and an environment that has
ended resets on its next step, which is no transition. Every array that a step returns is the caller's.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from tensorbroker_workers import atari, cartpole, vector_envs
from tensorbroker_workers.errors import Mistake, missing
from tensorbroker_workers.vector_envs import Envs as Envs

MAX_EPISODE_STEPS = 10_000  # In an environment with no limit of its own, a greedy policy may circle for ever.
SCREEN_SIDE = 36  # The Nature network needs this many pixels. A smaller image is treated as a grid of cells.


@dataclass(frozen=True)
class Env:
    """What the agents know of an environment, and the way to make copies of it."""

    id: str
    observations: spaces.Box
    actions: int
    threshold: float | None
    """The return at which Gymnasium counts the environment as solved."""
    adapted: bool = False
    """Whether the environment needs wrappers, which rules out a vector implementation of its own."""
    atari: bool = False
    """Whether the observations are an Atari game's screens, shrunk and stacked by `atari`."""

    @property
    def preset(self) -> str:
        """The environment's family, by its observations: vectors, small grids or screens."""
        shape = self.observations.shape
        return "control" if len(shape) == 1 else "minatar" if sorted(shape)[1] < SCREEN_SIDE else "atari"

    @property
    def frame_dims(self) -> int | None:
        """The trailing dimensions of one frame, where a table gains by storing frames."""
        return 2 if self.atari else 3 if self.preset == "atari" else None

    def make(self, count: int) -> Envs:
        if not self.adapted:
            if self.atari:
                return atari.make_vector(gym.spec(self.id), count)
            envs = vector_envs.native(self.id, count, self.observations, self.actions)
            if envs is not None:
                return envs
        return vector_envs.in_turn(lambda: _adapt(gym.make(self.id), screens=self.atari), count)


def find(env_id: str, *, raw_frames: bool = False) -> Env:
    """Looks an environment up, and refuses one that the agents can't play. See `Plan` for `raw_frames`."""
    try:
        _register(env_id)
        original = gym.make(env_id)  # Only this resolves every spelling of an id, and every kind of entry point.
    except (gym.error.Error, ImportError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise Mistake(f"can't make {env_id}: {' '.join(str(error).split())}") from None
    with contextlib.closing(original):
        screens = not raw_frames and atari.shows_screens(original)
        env = _adapt(original, screens=screens)
    assert original.unwrapped.spec is not None  # A wrapper's spec may name another id, which the entry point made.
    spec = gym.spec(original.unwrapped.spec.id)
    observations, actions = env.observation_space, env.action_space
    assert isinstance(observations, spaces.Box) and isinstance(actions, spaces.Discrete)
    adapted = not atari.fits_vector(spec) if screens else env is not original
    return Env(spec.id, observations, int(actions.n), spec.reward_threshold, adapted=adapted, atari=screens)


def _register(env_id: str) -> None:
    """Imports the package that may provide an environment, since Gymnasium does not."""
    if env_id in gym.registry:
        return
    try:
        if env_id.startswith(f"{cartpole.NAMESPACE}/"):
            cartpole.register()
        elif env_id.startswith("MinAtar/"):
            import minatar.gym

            if "MinAtar/Breakout-v1" not in gym.registry:
                minatar.gym.register_envs()
        else:
            import ale_py  # It also provides older names with no namespace, such as PongNoFrameskip-v4.

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    except ImportError as error:
        if env_id.startswith(("ALE/", "MinAtar/")):
            raise missing(str(error.name), "atari") from None


def _adapt(env: gym.Env[Any, Any], *, screens: bool) -> gym.Env[Any, Any]:
    assert env.spec is not None
    spec, limit = env.spec, env.spec.max_episode_steps
    env = _number_actions(env, spec.id)
    if screens:
        env, limit = atari.stack_screens(env), limit or spec.kwargs.get("max_num_frames_per_episode")
    env = _flatten_observations(env, spec.id)
    return env if limit else gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)


def _number_actions(env: gym.Env[Any, Any], name: str) -> gym.Env[Any, Any]:
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        if space.start == 0:
            return env
        return gym.wrappers.TransformAction(env, lambda action: space.start + action, spaces.Discrete(int(space.n)))
    if isinstance(space, spaces.MultiDiscrete):  # Each combination becomes one action.
        sizes = space.nvec.ravel().tolist()

        def combination(action: Any) -> NDArray[Any]:
            return np.asarray(space.start + np.reshape(np.unravel_index(action, sizes), space.shape), space.dtype)

        return gym.wrappers.TransformAction(env, combination, spaces.Discrete(math.prod(sizes)))
    kind = "continuous" if isinstance(space, spaces.Box) else type(space).__name__
    raise Mistake(f"{name} has {kind} actions, and these agents need Discrete or MultiDiscrete ones")


def _flatten_observations(env: gym.Env[Any, Any], name: str) -> gym.Env[Any, Any]:
    space = env.observation_space
    if isinstance(space, spaces.Box) and len(space.shape) in (1, 3):
        return env
    if not space.is_np_flattenable:
        raise Mistake(f"{name} has observations of varying size, which these agents can't take")
    return gym.wrappers.FlattenObservation(env)  # Discrete parts become one-hot.
