"""How a table picks its items. Item n, in the order of insertion, lies in slot n % slots."""

import math
from typing import Any

import numpy as np

from tensorbroker.wire import Array

Seed = list[int] | None


class Selector:
    """Picks among items `first` to `end`. The table says which items come and go; a selector never sees their data.

    An item's mass is its share of the draws. The defaults are those of a selector that keeps no masses.
    """

    BYTES_PER_SLOT = 0
    turnover_ends = math.inf
    """What the selector remembers of priorities moves on when the item with this number is evicted."""

    def __init__(self, slots: int, alpha: float, seed: Seed = None) -> None:
        self._slots, self._rng = slots, np.random.default_rng(seed)

    def choices(self, first: int, end: int) -> int:
        """How many of the items can be drawn."""
        return end - first

    def draw(self, count: int, beta: float, first: int, end: int) -> tuple[Array, Array, Array]:
        """Some slots, with their importance weights and their probabilities."""
        raise NotImplementedError

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        """Some slots and their masses, for a learner that works out the probabilities over several shards."""
        raise NotImplementedError

    def masses_for(self, priorities: Array | None, count: int) -> Array | None:
        """The masses of items with these priorities, or with the default priority."""

    def add(self, start: int, stop: int, masses: Array | None, highest: float = 0.0) -> None:
        """Items `start` to `stop` may now be drawn. `highest` is the highest priority that their writer gave."""

    def complete(self, starts: Array) -> Array | None:
        """The windows at these steps may now be drawn. Returns those of them that took the default priority."""

    def update(self, numbers: Array, masses: Array, highest: float = 0.0) -> None:
        """Gives new masses to some items."""

    def evict(self, start: int, stop: int, end: int) -> None:
        """Items `start` to `stop` are gone, and the table's items will then reach up to `end`."""

    def is_drawable(self, numbers: Array) -> Array:
        """Which of some items have a priority that counts."""
        return np.ones(len(numbers), bool)

    def masses_of(self, numbers: Array) -> Array | None:
        """The masses that some items have now."""

    def priorities_of(self, numbers: Array) -> Array | None:
        """The priorities that some items' masses stand for."""

    def weigh(self) -> tuple[float, float, float]:
        """The total mass, this shard's default priority, and the whole table's as `tell` last gave it."""
        return 0.0, 0.0, 0.0

    def tell(self, highest: float) -> None:
        """Takes the default priority of the whole table that this shard is part of."""

    def state(self) -> dict[str, Any]:
        """What the journal must keep beside the masses, and give back to `restore`."""
        return {}

    def restore(self, state: dict[str, Any]) -> None: ...


class Uniform(Selector):
    """Every item is equally likely."""

    def draw(self, count: int, beta: float, first: int, end: int) -> tuple[Array, Array, Array]:
        slots = self._rng.integers(first, end, count) % self._slots
        return slots, np.ones(count, np.float32), np.full(count, 1 / (end - first), np.float32)

    def pick(self, count: int, first: int, end: int) -> tuple[Array, Array]:
        return self._rng.integers(first, end, count) % self._slots, np.ones(count)
