"""Selectors that pick among the starts of whole windows. A slot has mass in the tree only while it is such a start."""

import numpy as np

from tensorbroker.core.replay.ring import spans
from tensorbroker.core.replay.selectors import Seed, Selector
from tensorbroker.core.replay.selectors.prioritized import LEAST, Prioritized
from tensorbroker.core.replay.selectors.sum_tree import SumTree, sum_tree
from tensorbroker.wire import Array

# A window of priority zero has this mass. It vanishes beside any other, and is uniform among its like.
_TRACE = LEAST * 1e-27


class UniformWindows(Selector):
    BYTES_PER_SLOT = SumTree.BYTES_PER_LEAF

    def __init__(self, slots: int, alpha: float, seed: Seed = None) -> None:
        super().__init__(slots, alpha, seed)
        self.tree, self._count = sum_tree(slots), 0

    def choices(self, first: int, end: int) -> int:
        return self._count

    def draw(self, count: int, beta: float, first: int, end: int) -> tuple[Array, Array, Array]:
        return self._starts(count, first, end), np.ones(count, np.float32), np.full(count, 1 / self._count, np.float32)

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        return self._starts(count, first, end), np.ones(count)

    def complete(self, starts: Array) -> None:
        self.tree.set(starts % self._slots, np.ones(len(starts)))
        self._count += len(starts)

    def evict(self, start: int, stop: int, end: int) -> None:
        self._count -= _clear(self.tree, start, stop, self._slots)

    def _starts(self, count: int, first: int, end: int) -> Array:
        """Where most steps are starts, it is quicker to try some at random than to walk the tree."""
        if 2 * self._count > end - first:
            slots: Array = self._rng.integers(first, end, 2 * count + 8) % self._slots
            if len(found := slots[self.tree.leaves.take(slots) > 0]) >= count:
                return found[:count]
        return self.tree.draw(count, self._rng)


class PrioritizedWindows(Prioritized):
    """It also keeps the mass that each step was given, or NaN, since a step comes long before its window is whole."""

    BYTES_PER_SLOT = Prioritized.BYTES_PER_SLOT + 8

    def __init__(self, slots: int, alpha: float, seed: Seed = None) -> None:
        super().__init__(slots, alpha, seed)
        self._given, self._count = np.empty(slots), 0

    def choices(self, first: int, end: int) -> int:
        return self._count

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        slots, masses = super().pick(count, first, end)
        return slots, masses if self.weigh()[0] else np.ones(count)

    def masses_for(self, priorities: Array | None, count: int) -> Array:
        return np.full(count, np.nan) if priorities is None else super().masses_for(priorities, count)

    def add(self, start: int, stop: int, masses: Array | None, highest: float = 0.0) -> None:
        assert masses is not None
        for slots, rows in spans(start, stop, self._slots):
            self._given[slots] = masses[rows]

    def complete(self, starts: Array) -> Array:
        slots = starts % self._slots
        masses = self._given[slots]
        lacks: Array = np.isnan(masses)
        self._note(masses[~lacks])
        self._given[slots[lacks]] = masses[lacks] = super().masses_for(None, 1)
        self.tree.set(slots, np.maximum(masses, _TRACE))
        self._count += len(starts)
        return starts[lacks]

    def update(self, numbers: Array, masses: Array, highest: float = 0.0) -> None:
        slots = numbers % self._slots
        is_whole = self.tree.leaves.take(slots) > 0
        if (lacks := np.isnan(masses)).any():  # The journal gives these for steps that had no priority yet.
            slots, masses, is_whole = slots[~lacks], masses[~lacks], is_whole[~lacks]
        self._given[slots] = masses
        self.tree.set(slots[is_whole], np.maximum(masses[is_whole], _TRACE))
        if highest:
            self._note(masses[is_whole])

    def evict(self, start: int, stop: int, end: int) -> None:
        self._count -= _clear(self.tree, start, stop, self._slots)
        super().evict(start, stop, end)

    def masses_of(self, numbers: Array) -> Array:
        return self._given.take(numbers % self._slots)

    def is_drawable(self, numbers: Array) -> Array:
        return self.tree.leaves.take(numbers % self._slots) > 0

    def weigh(self) -> tuple[float, float, float]:
        mass, highest, told = super().weigh()
        return mass if mass >= LEAST else 0.0, highest, told

    def _note(self, masses: Array) -> None:
        """Only the priorities of whole windows count toward the default."""
        if len(masses):
            self._highest = max(self._highest, float(self._priorities_for(masses.max())))


def _clear(tree: SumTree, start: int, stop: int, slots: int) -> int:
    """Takes the mass from items `start` to `stop`, and returns how many had any."""
    cleared = 0
    for run, _ in spans(start, stop, slots):
        if count := int(np.count_nonzero(tree.leaves[run])):
            tree.set_range(run.start, run.stop, 0.0)
            cleared += count
    return cleared
