"""ale-py's games, as stacks of four 84 x 84 gray frames. No argument of an id is lost.

ale-py's vector environment is the fast way, but it takes only some of a single environment's arguments, and no
wrappers. An id that needs more is played as it was registered, and its screens are shrunk and stacked here.
"""

import re
import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator
from numpy.typing import NDArray

from tensorbroker_workers.vector_envs import Envs

SIDE, STACK, FRAMESKIP = 84, 4, 4
MAX_FRAMES = 108_000  # This is half an hour of play, and the limit of ale-py's own ids.
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
_VECTOR_ARGUMENTS = {"game", "frameskip", "repeat_action_probability", "full_action_space"}
_VECTOR_ARGUMENTS |= {"max_num_frames_per_episode", "obs_type", "render_mode", "continuous_action_threshold"}


def shows_screens(env: gym.Env[Any, Any]) -> bool:
    """Whether this is an Atari game that shows the emulator's screen, and not its RAM or frames of its own making."""
    ale_py = sys.modules.get("ale_py")
    if ale_py is None or not isinstance(env.unwrapped, ale_py.AtariEnv):
        return False
    space, screen = env.observation_space, tuple(env.unwrapped.ale.getScreenDims())
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.shape in (screen, (*screen, 3))


def fits_vector(spec: EnvSpec) -> bool:
    """Whether ale-py's vector environment can play the game just as it was registered."""
    from ale_py.env import AtariEnv

    creator: object = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    given = {name for name, value in spec.kwargs.items() if value is not None and value is not False}
    plain = creator is AtariEnv and not spec.additional_wrappers
    return plain and given <= _VECTOR_ARGUMENTS and isinstance(spec.kwargs.get("frameskip", FRAMESKIP), int)


def make_vector(spec: EnvSpec, count: int) -> Envs:
    """Rewards are unclipped, so returns are scores."""
    from ale_py.vector_env import AtariVectorEnv

    frameskip = spec.kwargs.get("frameskip", FRAMESKIP)
    limits = spec.kwargs.get("max_num_frames_per_episode"), (spec.max_episode_steps or 0) * frameskip
    sticky = spec.kwargs.get("repeat_action_probability", 0.25)  # The two classes' defaults differ.
    return AtariVectorEnv(
        spec.kwargs["game"],
        count,
        frameskip=frameskip,
        maxpool=frameskip > 1,
        repeat_action_probability=sticky,
        full_action_space=bool(spec.kwargs.get("full_action_space")),
        max_num_frames_per_episode=min(filter(None, limits), default=MAX_FRAMES),
        reward_clipping=False,
        num_threads=1,
    )


def stack_screens(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Gymnasium's own wrappers for this need OpenCV."""
    assert env.observation_space.shape
    rows, columns = map(_averaging, env.observation_space.shape[:2])

    def shrink(screen: NDArray[np.uint8]) -> NDArray[np.uint8]:
        gray = screen @ _LUMINANCE if screen.ndim == 3 else screen
        return np.asarray(np.rint(rows @ gray @ columns.T), np.uint8)

    frames = gym.wrappers.TransformObservation(env, shrink, spaces.Box(0, 255, (SIDE, SIDE), np.uint8))
    return gym.wrappers.FrameStackObservation(frames, STACK)


def _averaging(length: int) -> NDArray[np.float32]:
    """The matrix that turns `length` pixels into SIDE, each the mean of the area that it covers."""
    shares = np.eye(length, dtype=np.float32).repeat(SIDE, axis=0)
    return np.asarray(shares.reshape(SIDE, length, length).mean(axis=1))


def usual_skip(spec: EnvSpec) -> dict[str, int]:
    """ale-py's older ids skip no frames, or a random number. This argument gives them the usual skip."""
    game = spec.kwargs.get("game", "").title().replace("_", "")
    older = re.fullmatch(rf"{game}(NoFrameskip|Deterministic)?-v[04]", spec.id)
    return {"frameskip": FRAMESKIP} if older else {}
