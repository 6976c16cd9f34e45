"""A selector for which every item is equally likely."""

import numpy as np

from tensorbroker.core.replay.selectors import Selector
from tensorbroker.wire import Array


class Uniform(Selector):
    def draw(self, count: int, beta: float, first: int, end: int) -> tuple[Array, Array, Array]:
        slots = self._rng.integers(first, end, count) % self._slots
        return slots, np.ones(count, np.float32), np.full(count, 1 / (end - first), np.float32)

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        return self._rng.integers(first, end, count) % self._slots, np.ones(count)
