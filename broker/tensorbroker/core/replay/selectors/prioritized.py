"""A selector for which an item's mass is priority^alpha, and P(i) is its share of the total.

An item's importance weight is P(i)^-beta, over the largest in the batch. While all masses are zero, draws are uniform.
"""

from typing import Any

import numpy as np

from tensorbroker.core.replay.ring import spans
from tensorbroker.core.replay.selectors import Seed, Selector, Uniform
from tensorbroker.core.replay.selectors.sum_tree import SumTree, sum_tree
from tensorbroker.protocol import integer, number
from tensorbroker.wire import Array

LEAST, MOST = 1e-280, 1e280  # Within these bounds a positive mass stays positive, and no sum overflows.


class Prioritized(Selector):
    """The masses, and the default priority: the highest given in this turnover of the table, or in the last.

    With a seed, a turnover ends only at a draw, so that it does not depend on how inserts were joined into messages.
    """

    BYTES_PER_SLOT = SumTree.BYTES_PER_LEAF

    def __init__(self, slots: int, alpha: float, seed: Seed = None) -> None:
        super().__init__(slots, alpha, seed)
        self.tree = sum_tree(slots)
        self._alpha, self._fallback, self._is_seeded = alpha, Uniform(slots, alpha, seed), seed is not None
        self._highest = self._highest_before = self._highest_elsewhere = 0.0
        self.turnover_ends = 0

    def draw(self, count: int, beta: float, first: int, end: int) -> tuple[Array, Array, Array]:
        self._turn_over(first, end)
        total = self.tree.total()
        if not total:
            return self._fallback.draw(count, beta, first, end)
        slots = self.tree.draw(count, self._rng)
        masses = self.tree.leaves.take(slots)
        return slots, ((masses.min() / masses) ** beta).astype(np.float32), (masses / total).astype(np.float32)

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        self._turn_over(first, end)
        if not self.tree.total():
            return self._fallback.pick(count, first, end)
        slots = self.tree.draw(count, self._rng)
        return slots, self.tree.leaves.take(slots)

    def masses_for(self, priorities: Array | None, count: int) -> Array:
        if priorities is None:
            priorities = np.full(count, max(self._highest, self._highest_before, self._highest_elsewhere) or 1.0)
        with np.errstate(over="ignore"):
            masses: Array = priorities**self._alpha
        np.minimum(masses, MOST, out=masses)
        np.maximum(masses, LEAST, out=masses, where=priorities > 0)
        return masses

    def add(self, start: int, stop: int, masses: Array | None, highest: float = 0.0) -> None:
        assert masses is not None
        for slots, rows in spans(start, stop, self._slots):
            self.tree.set_range(slots.start, slots.stop, masses[rows])
        self._highest = max(self._highest, highest)

    def update(self, numbers: Array, masses: Array, highest: float = 0.0) -> None:
        self.tree.set(numbers % self._slots, masses)
        self._highest = max(self._highest, highest)

    def evict(self, start: int, stop: int, end: int) -> None:
        for slots, _ in spans(max(start, end - self._slots), stop, self._slots):  # `add` overwrites the other slots.
            self.tree.set_range(slots.start, slots.stop, 0.0)
        if not self._is_seeded:
            self._turn_over(stop, end)

    def _turn_over(self, first: int, end: int) -> None:
        if first > self.turnover_ends:
            self.turnover_ends = end
            if self._highest:
                self._highest, self._highest_before = 0.0, self._highest

    def masses_of(self, numbers: Array) -> Array:
        return self.tree.leaves.take(numbers % self._slots)

    def priorities_of(self, numbers: Array) -> Array:
        return self._priorities_for(self.masses_of(numbers))

    def _priorities_for(self, masses: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.minimum(masses ** (1 / self._alpha), np.finfo(float).max)

    def weigh(self) -> tuple[float, float, float]:
        return self.tree.total(), max(self._highest, self._highest_before), self._highest_elsewhere

    def tell(self, highest: float) -> None:
        self._highest_elsewhere = highest

    def state(self) -> dict[str, Any]:
        return {"highest": (self._highest, self._highest_before), "turnover": self.turnover_ends}

    def restore(self, state: dict[str, Any]) -> None:
        self._highest, self._highest_before = (number("highest", given) for given in state.get("highest", (0, 0)))
        self.turnover_ends = integer("turnover", state.get("turnover", 0), least=0)
