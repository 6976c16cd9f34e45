"""How the steps that SB3 adds become a table's items, one for each transition.

An item is a flat dict: `obs`, `next_obs`, `action`, `reward` and `done`, with SB3's own dtypes and shapes. A Dict
observation has `obs.KEY` and `next_obs.KEY` for each key. `done` is 0 where an episode only ran out of time.

With `n_steps` above 1, `reward` is a row of that many, of which the first `steps` count. They are not summed here, as
`tb.NStep` would, because `VecNormalize` scales and clips each by the statistics that it has when they are sampled.
"""

from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape, is_image_space

import tensorbroker as tb

Array = NDArray[Any]
Rows = dict[str, Array]

_SMALLEST_FRAME = 1024  # Below this many bytes, expanding frames one by one costs more than sharing them saves.


class Transitions:
    """The fields of a buffer's items, and the newest steps of its environments. One thread owns it.

    `step` holds the latest step, with a row for each environment. `_recent` holds copies of the last `n_steps`, and
    `_waiting` counts, for each environment, how many of those start a transition that is not yet complete.
    """

    def __init__(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], envs: int, n_steps: int):
        self._n_steps, self._is_dict = n_steps, isinstance(observation_space, spaces.Dict)
        parts: dict[Any, spaces.Space[Any]] = {None: observation_space}
        if isinstance(observation_space, spaces.Dict):
            parts = dict(observation_space.spaces)
        self._keys = list(parts)
        self.step: Rows = {}
        self.frames: dict[str, int] = {}
        for key, space in parts.items():
            for name in _field("obs", key), _field("next_obs", key):
                self.step[name] = np.zeros((envs, *get_obs_shape(space)), space.dtype)
                if dimensions := _frame_dimensions(space, self.step[name][0]):
                    self.frames[name] = dimensions
        action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
        self.step["action"] = np.zeros((envs, get_action_dim(action_space)), action_dtype)
        self.step["reward"], self.step["done"] = np.zeros((2, envs), np.float32)
        self.like = {name: np.zeros_like(rows[0, ...]) for name, rows in self.step.items()}
        if n_steps > 1:
            self.like |= {"reward": np.zeros(n_steps, np.float32), "steps": np.zeros((), np.int32)}
        self._recent: deque[Rows] = deque(maxlen=n_steps)
        self._waiting = np.zeros(envs, np.int64)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, timed_out: list[Any]) -> Rows | None:
        """The items that a step completes, which are valid until the next call. It casts as SB3's own buffer does."""
        step = self.step
        for side, given in ("obs", obs), ("next_obs", next_obs):
            for key in self._keys:
                _fill(step, _field(side, key), given if key is None else given[key])
        _fill(step, "action", action)
        _fill(step, "reward", reward)
        _fill(step, "done", done)
        ended = None if self._n_steps == 1 else step["done"] != 0
        if any(timed_out):
            step["done"][np.array(timed_out, bool)] = 0
            ended = None if ended is None else ended | np.array(timed_out, bool)
        if ended is None:
            return step
        self._recent.append({name: rows.copy() for name, rows in step.items()})
        self._waiting += 1
        is_full = self._waiting == self._n_steps
        rows = self._rows(ended, is_full)
        self._waiting -= is_full
        self._waiting[ended] = 0
        return rows

    @property
    def waiting(self) -> int:
        return int(self._waiting.sum())

    def cut_short(self) -> Rows | None:
        """The transitions that still wait for rewards, as SB3 samples them: as if time ran out at the latest step."""
        return self._rows(np.True_, np.False_)

    def observations(self, rows: Rows, side: str) -> Any:
        return {key: rows[_field(side, key)] for key in self._keys} if self._is_dict else rows[side]

    def describe(self) -> dict[str, str]:
        return {name: f"{item.dtype}{list(item.shape)}" for name, item in self.like.items()}

    def _rows(self, ended: Any, is_full: Any) -> Rows | None:
        """Every waiting transition of the `ended` environments, and the oldest of those that are full."""
        parts, recent = [], list(self._recent)
        for steps in range(len(recent), 0, -1):
            due = (self._waiting >= steps) & (ended | is_full if steps == self._n_steps else ended)
            if len(envs := due.nonzero()[0]):
                parts.append(self._spanning(recent[-steps:], envs))
        if len(parts) > 1:
            return {name: np.concatenate([part[name] for part in parts]) for name in self.like}
        return parts[0] if parts else None

    def _spanning(self, steps: list[Rows], envs: Array) -> Rows:
        rows = {name: steps[0 if name.startswith(("obs", "action")) else -1][name][envs] for name in self.step}
        rows["reward"] = np.zeros((len(envs), self._n_steps), np.float32)
        for index, step in enumerate(steps):
            rows["reward"][:, index] = step["reward"][envs]
        rows["steps"] = np.full(len(envs), len(steps), np.int32)
        return rows


def _field(side: str, key: Any) -> str:
    return side if key is None else f"{side}.{key}"


def _fill(step: Rows, name: str, given: Any) -> None:
    rows, given = step[name], np.asarray(given)
    try:
        rows[...] = given.reshape(rows.shape) if rows.ndim < 3 and given.size == rows.size else given
    except ValueError as error:
        raise tb.Invalid(f"{name!r} does not fit {len(rows)} environments of this space: {error}") from None


def _frame_dimensions(space: spaces.Space[Any], item: Array) -> int:
    """How many of an observation's last dimensions make one frame, or 0 if it is no image.

    SB3 puts channels first, and stacks along them. Each channel is then a frame, whether of grey or of colour, so
    that stacks share theirs whatever their depth.
    """
    if item.ndim < 2 or (item.nbytes < _SMALLEST_FRAME and not is_image_space(space)):
        return 0
    is_channels_last = item.ndim > 2 and item.shape[-1] < min(item.shape[-3:-1])
    dimensions = 3 if is_channels_last else 2
    return dimensions if item[(0,) * (item.ndim - dimensions)].nbytes >= _SMALLEST_FRAME else item.ndim
