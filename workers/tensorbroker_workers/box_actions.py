"""Continuous actions. An agent gives a flat vector of numbers from -1 to 1, whatever the space's shape and bounds."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorActionWrapper
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.vector_envs import Envs

_HUGE = 1e18  # Some environments write the largest number of their dtype to mean that there is no bound.


def require_bounds(space: spaces.Box, name: str) -> None:
    bounds = np.abs(np.array([space.low, space.high], np.float64))
    if not (space.is_bounded() and (bounds < _HUGE).all()):
        raise Mistake(
            f"{name} has continuous actions without bounds, {space}; dpg needs a finite low and high for each, "
            "so give the environment's action_space the range that is worth trying"
        )


class Rescaled(VectorActionWrapper):
    """Maps -1 to the space's lower bounds and 1 to its upper ones. What the environments get is always in the space."""

    def __init__(self, envs: Envs, space: spaces.Box) -> None:
        super().__init__(envs)
        self._space = space
        self._low, self._high = space.low.astype(np.float64), space.high.astype(np.float64)
        self.single_action_space = spaces.Box(-1, 1, (space.low.size,))
        self.action_space = batch_space(self.single_action_space, envs.num_envs)

    def actions(self, actions: Any) -> NDArray[Any]:
        share = (np.asarray(actions, np.float64).reshape(self.num_envs, *self._space.shape) + 1) / 2
        values = ((1 - share) * self._low + share * self._high).clip(self._low, self._high)
        return np.asarray(values if self._space.low.dtype.kind == "f" else values.round(), self._space.dtype)
