"""How a table picks its items. Items are numbered in the order of their insertion, and item n lies in slot n % slots."""

from typing import NamedTuple

import numpy as np

from tensorbroker.core.replay.ring import spans
from tensorbroker.core.replay.sum_tree import SumTree
from tensorbroker.wire.dtypes import Array

_LEAST, _MOST = 1e-280, 1e280  # a positive mass stays positive, and no sum overflows


class Draw(NamedTuple):
    slots: Array
    weights: Array | float
    probabilities: Array | float


class Uniform:
    BYTES_PER_SLOT = 0

    def __init__(self, slots: int, rng: np.random.Generator) -> None:
        self._slots, self._rng = slots, rng

    def add(self, start: int, stop: int, priorities: Array | None, highest: float) -> None:
        pass

    def evict(self, start: int, stop: int, end: int) -> None:
        pass

    def draw(self, count: int, beta: float, first: int, end: int) -> Draw:
        return Draw(self._rng.integers(first, end, count) % self._slots, 1.0, 1 / (end - first))


class Prioritized(Uniform):
    """P(i) is p_i^alpha over their sum, and the importance weight is P(i)^-beta over the batch's largest."""

    BYTES_PER_SLOT = SumTree.BYTES_PER_LEAF

    def __init__(self, slots: int, rng: np.random.Generator, alpha: float) -> None:
        super().__init__(slots, rng)
        self._alpha = alpha
        self.tree = SumTree(slots)
        self._highest = self._highest_before = 0.0  # given in this turnover of the table, and in the one before
        self._turnover_ends = 0

    @property
    def default_priority(self) -> float:
        return max(self._highest, self._highest_before) or 1.0

    def add(self, start: int, stop: int, priorities: Array | None, highest: float) -> None:
        self._highest = max(self._highest, highest)
        masses = self._masses(np.full(stop - start, self.default_priority) if priorities is None else priorities)
        for slots, rows in spans(start, stop, self._slots):
            self.tree.set_range(slots.start, slots.stop, masses[rows])

    def update(self, numbers: Array, priorities: Array, highest: float) -> None:
        self._highest = max(self._highest, highest)
        self.tree.set(numbers % self._slots, self._masses(priorities))

    def evict(self, start: int, stop: int, end: int) -> None:
        """Items `start` to `stop` are gone, and the table's items will then reach up to `end`."""
        for slots, _ in spans(max(start, end - self._slots), stop, self._slots):  # the rest are being overwritten
            self.tree.set_range(slots.start, slots.stop, 0.0)
        if stop > self._turnover_ends:
            self._turnover_ends = end
            if self._highest:
                self._highest, self._highest_before = 0.0, self._highest

    def draw(self, count: int, beta: float, first: int, end: int) -> Draw:
        total = self.tree.total()
        if not total:
            return super().draw(count, beta, first, end)
        slots = self.tree.draw(count, self._rng)
        masses = self.tree.leaves.take(slots)
        return Draw(slots, (masses.min() / masses) ** beta, masses / total)

    def _masses(self, priorities: Array) -> Array:
        with np.errstate(over="ignore"):
            masses: Array = priorities**self._alpha
        np.minimum(masses, _MOST, out=masses)
        return np.maximum(masses, _LEAST, out=masses, where=priorities > 0)
