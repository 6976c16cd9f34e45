"""Gymnasium environments, in the one form that the agents handle.

An observation is one vector or one image, and an action is one of 0 to n - 1, or a vector of numbers from -1 to 1.
Every episode ends, and an environment that has ended resets on its next step, which is no transition. Every array that
a step returns is the caller's.
"""

import contextlib
import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from tensorbroker_workers import atari, box_actions, cartpole, user_code, vector_envs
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
    """How many there are to choose from, or how many numbers make a continuous one."""
    threshold: float | None
    """The return at which Gymnasium counts the environment as solved."""
    adapted: bool = False
    """Whether the environment needs wrappers, which rules out a vector implementation of its own."""
    atari: bool = False
    """Whether the observations are an Atari game's screens, shrunk and stacked by `atari`."""
    bounds: spaces.Box | None = None
    """The environment's own action space, if that is continuous."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """What `--env-arg` passes to `gym.make`."""
    network: str | None = None
    """The MODULE:NAME of the user's torso for these observations, from this process's own command line."""
    unflattened: spaces.Space[Any] | None = None
    """The observations before they were made one vector, which is how a user's torso gets them."""

    @property
    def continuous(self) -> bool:
        return self.bounds is not None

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
        spec, envs = _spec(self.id, self.arguments, screens=self.atari), None
        if not self.adapted:
            if self.atari:
                return atari.make_vector(spec, count)
            actions = spaces.Discrete(self.actions) if self.bounds is None else self.bounds
            envs = vector_envs.native(spec, count, self.observations, actions)
        if envs is None:
            envs = vector_envs.in_turn(lambda: _adapt(gym.make(spec), screens=self.atari), count)
        return envs if self.bounds is None else box_actions.Rescaled(envs, self.bounds)


def find(
    env_id: str, arguments: Mapping[str, Any] | None = None, *, network: str | None = None, raw_frames: bool = False
) -> Env:
    """Looks an environment up, and refuses one that no agent can play. See `Plan` for `raw_frames`."""
    arguments = arguments or {}
    with contextlib.closing(_make_first(env_id, arguments)) as original:
        screens = not raw_frames and atari.shows_screens(original)
        env = _adapt(original, screens=screens)
        if arguments:  # Many environments keep a value of the wrong type, and trip on it only when they are played.
            with user_code.reporting(f"{env_id} failed in its first step, with the arguments {arguments}"):
                original.reset(seed=0)
                original.step(original.action_space.sample())
    assert original.unwrapped.spec is not None  # A wrapper's spec may name another id, which the entry point made.
    spec = _spec(original.unwrapped.spec.id, arguments, screens=screens)
    observations, actions = env.observation_space, env.action_space
    assert isinstance(observations, spaces.Box) and isinstance(actions, spaces.Discrete | spaces.Box)
    return Env(
        spec.id,
        observations,
        actions.low.size if isinstance(actions, spaces.Box) else int(actions.n),
        spec.reward_threshold,
        adapted=not atari.fits_vector(spec) if screens else env is not original,
        atari=screens,
        bounds=actions if isinstance(actions, spaces.Box) else None,
        arguments=arguments,
        network=network,
        unflattened=None if screens else original.observation_space,
    )


def _make_first(env_id: str, arguments: Mapping[str, Any]) -> gym.Env[Any, Any]:
    """Only `gym.make` resolves every spelling of an id, and every kind of entry point."""
    failure, module = f"can't make {env_id}", env_id.rpartition(":")[0]
    if ":" in env_id:
        user_code.import_module(module, failure)
    with user_code.reporting(failure):
        try:
            _register(env_id)
            return gym.make(env_id, **copy.deepcopy(arguments))
        except (gym.error.Error, ImportError, TypeError, ValueError, RuntimeError, OSError) as error:
            raise Mistake(f"{failure}: {' '.join(str(error).split())}{user_code.hidden_note(module)}") from None


def _spec(env_id: str, arguments: Mapping[str, Any], *, screens: bool) -> EnvSpec:
    """The id as if it had been registered with these arguments. Two of them are for `gym.make` itself."""
    spec = gym.spec(env_id)
    kwargs = {**spec.kwargs, **(atari.usual_skip(spec) if screens else {}), **arguments}
    limit = kwargs.pop("max_episode_steps") if "max_episode_steps" in arguments else None
    unchecked = kwargs.pop("disable_env_checker") if "disable_env_checker" in arguments else None
    return replace(
        spec,
        kwargs=kwargs,
        max_episode_steps=None if limit == -1 else limit or spec.max_episode_steps,
        disable_env_checker=spec.disable_env_checker if unchecked is None else unchecked,
    )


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
    env = _adapt_actions(env, spec.id)
    if screens:
        env, limit = atari.stack_screens(env), limit or spec.kwargs.get("max_num_frames_per_episode")
    env = _flatten_observations(env, spec.id)
    return env if limit else gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)


def _adapt_actions(env: gym.Env[Any, Any], name: str) -> gym.Env[Any, Any]:
    space = env.action_space
    if isinstance(space, spaces.Box):  # These are rescaled for a whole vector at once.
        box_actions.require_bounds(space, name)
        return env
    if isinstance(space, spaces.Discrete):
        if space.start == 0:
            return env
        return gym.wrappers.TransformAction(env, lambda action: space.start + action, spaces.Discrete(int(space.n)))
    if isinstance(space, spaces.MultiDiscrete):  # Each combination becomes one action.
        sizes = space.nvec.ravel().tolist()

        def combination(action: Any) -> NDArray[Any]:
            return np.asarray(space.start + np.reshape(np.unravel_index(action, sizes), space.shape), space.dtype)

        return gym.wrappers.TransformAction(env, combination, spaces.Discrete(math.prod(sizes)))
    raise Mistake(f"{name} has {type(space).__name__} actions, and the agents need Discrete, MultiDiscrete or Box ones")


def _flatten_observations(env: gym.Env[Any, Any], name: str) -> gym.Env[Any, Any]:
    space = env.observation_space
    if isinstance(space, spaces.Box) and len(space.shape) in (1, 3):
        return env
    if not space.is_np_flattenable:
        raise Mistake(f"{name} has observations of varying size, which these agents can't take")
    return gym.wrappers.FlattenObservation(env)  # Discrete parts become one-hot.
