"""How a table picks its items. Item n, in the order of insertion, lies in slot n % slots."""

from typing import NamedTuple

import numpy as np

from tensorbroker.core.replay.ring import spans
from tensorbroker.core.replay.sum_tree import SumTree, sum_tree
from tensorbroker.wire.dtypes import Array

_LEAST, _MOST = 1e-280, 1e280  # a positive mass stays positive, and no sum overflows
_SURVEYED = 512  # items that stand for all in the stats


class Draw(NamedTuple):
    slots: Array
    weights: Array
    probabilities: Array


class Uniform:
    BYTES_PER_SLOT = 0

    def __init__(self, slots: int, rng: np.random.Generator) -> None:
        self._slots, self._rng = slots, rng

    def masses(self, priorities: Array | None, count: int) -> Array | None:
        return None

    def note(self, highest: float) -> None:
        """The highest of some priorities that a client gave."""

    def add(self, start: int, stop: int, masses: Array | None) -> None:
        pass

    def evict(self, start: int, stop: int, end: int) -> None:
        """Items `start` to `stop` are gone, and the table's items will then reach up to `end`."""

    def draw(self, count: int, beta: float, first: int, end: int) -> Draw:
        slots = self._rng.integers(first, end, count) % self._slots
        return Draw(slots, np.ones(count, np.float32), np.full(count, 1 / (end - first), np.float32))

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        """Slots and their masses, for a learner that works out the chances over several shards."""
        return self._rng.integers(first, end, count) % self._slots, np.ones(count)

    def spread(self, first: int, end: int) -> dict[str, float] | None:
        """The least, the median and the highest raw priority, among evenly spaced items."""
        return None


class Prioritized(Uniform):
    """An item's mass is priority^alpha, and P(i) is its share of the total.

    Its importance weight is P(i)^-beta, over the largest in the batch.
    """

    BYTES_PER_SLOT = SumTree.BYTES_PER_LEAF

    def __init__(self, slots: int, rng: np.random.Generator, alpha: float) -> None:
        super().__init__(slots, rng)
        self.alpha = alpha
        self.tree = sum_tree(slots)
        self.highest = self.highest_before = 0.0  # given in this turnover of the table, and in the one before
        self.turnover_ends = 0
        self.elsewhere = 0.0  # the highest on any shard of the table

    def masses(self, priorities: Array | None, count: int) -> Array:
        if priorities is None:
            priorities = np.full(count, max(self.highest, self.highest_before, self.elsewhere) or 1.0)
        with np.errstate(over="ignore"):
            masses: Array = priorities**self.alpha
        np.minimum(masses, _MOST, out=masses)
        np.maximum(masses, _LEAST, out=masses, where=priorities > 0)
        return masses

    def note(self, highest: float) -> None:
        self.highest = max(self.highest, highest)

    def add(self, start: int, stop: int, masses: Array | None) -> None:
        assert masses is not None
        for slots, rows in spans(start, stop, self._slots):
            self.tree.set_range(slots.start, slots.stop, masses[rows])

    def update(self, numbers: Array, masses: Array) -> None:
        self.tree.set(numbers % self._slots, masses)

    def evict(self, start: int, stop: int, end: int) -> None:
        for slots, _ in spans(max(start, end - self._slots), stop, self._slots):  # the rest are being overwritten
            self.tree.set_range(slots.start, slots.stop, 0.0)
        if stop > self.turnover_ends:
            self.turnover_ends = end
            if self.highest:
                self.highest, self.highest_before = 0.0, self.highest

    def draw(self, count: int, beta: float, first: int, end: int) -> Draw:
        total = self.tree.total()
        if not total:
            return super().draw(count, beta, first, end)
        slots = self.tree.draw(count, self._rng)
        masses = self.tree.leaves.take(slots)
        return Draw(slots, ((masses.min() / masses) ** beta).astype(np.float32), (masses / total).astype(np.float32))

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        if not self.tree.total():
            return super().pick(count, first, end)
        slots = self.tree.draw(count, self._rng)
        return slots, self.tree.leaves.take(slots)

    def spread(self, first: int, end: int) -> dict[str, float]:
        numbers = np.arange(first, end, -(-(end - first) // _SURVEYED) | 1)  # an even stride would follow batches
        masses = np.sort(self.tree.leaves.take(numbers % self._slots))[[0, len(numbers) // 2, -1]]
        with np.errstate(over="ignore"):
            priorities = np.minimum(masses ** (1 / self.alpha), np.finfo(float).max)
        return dict(zip(("min", "median", "max"), priorities.tolist(), strict=True))
