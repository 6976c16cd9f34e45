"""A wide sum tree in float64, walked for a whole batch at once.

Parents are always recomputed from their children, never adjusted by a difference, so no error builds up and a
subtree of zeros sums to exactly zero. Each level draws afresh among a node's children, so a mass of 1e-8 is not
rounded away by a mass of 1e8 elsewhere.
"""

import itertools

import numpy as np

from tensorbroker.core.replay import compiled
from tensorbroker.wire import Array

_SHIFT = 4
_FAN = 1 << _SHIFT
_BLOCK = 8192  # So many draws are made at a time, which bounds the scratch memory.
_MOST_AHEAD = 2048  # Beside a walk of so many, the fixed cost is small.

_ONES = np.ones(_FAN)
_PREFIXES = np.tril(np.ones((_FAN, _FAN)))  # One product with this matrix is several times faster than cumsum.


class SumTree:
    """A mass for each slot, and levels of sums above the masses, all in one array."""

    BYTES_PER_LEAF = 9
    TOP = 4096  # A level this short is searched whole.

    def __init__(self, size: int) -> None:
        lengths = [-(-size // _FAN) * _FAN]
        while lengths[-1] > self.TOP:
            lengths.append(-(-lengths[-1] // _FAN**2) * _FAN)
        bounds = [0, *itertools.accumulate(lengths)]
        room = np.zeros(bounds[-1] + _FAN)
        skipped = -room.ctypes.data // room.itemsize % _FAN  # Then a node's children take two cache lines, not three.
        self._nodes, self._starts = room[skipped : skipped + bounds[-1]], np.array(bounds[:-1], np.int64)
        self._levels = [self._nodes[start:stop] for start, stop in itertools.pairwise(bounds)]
        self._steps = [(below.reshape(-1, _FAN), above) for below, above in itertools.pairwise(self._levels)]
        self.leaves = self._levels[0]
        self._running: Array | None = None  # This caches the top level's running sums until a mass changes.
        self._spare = np.empty(0, np.int64)  # These draws were made ahead, and likewise hold until then.
        self._asked = self._asked_before = 0  # So many were asked for since the last change, and in the lull before it.

    def total(self) -> float:
        return float(self._running_sums()[-1])

    def set(self, slots: Array, masses: Array) -> None:
        """Of duplicate slots, the last wins."""
        self._changed()
        self.leaves[slots] = masses
        for families, parents in self._steps:
            slots = slots >> _SHIFT
            parents[slots] = families.take(slots, axis=0).dot(_ONES)

    def set_range(self, start: int, stop: int, masses: Array | float) -> None:
        self._changed()
        self.leaves[start:stop] = masses
        for families, parents in self._steps:
            start, stop = start >> _SHIFT, ((stop - 1) >> _SHIFT) + 1
            parents[start:stop] = families[start:stop].dot(_ONES)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Independent slots, each in proportion to its mass. The total must be positive.

        Much of a small walk's cost is fixed, so it draws as many as are likely to be wanted before a mass changes.
        """
        if count > _BLOCK:
            return np.concatenate([self._walk(min(_BLOCK, left), rng) for left in range(count, 0, -_BLOCK)])
        if count > len(self._spare):
            left = self._asked_before - self._asked  # So many more were wanted in the last lull.
            likely = left if left > 0 else self._asked  # A lull that has outlasted that one may go on as long again.
            self._spare = self._walk(max(count, min(likely, _MOST_AHEAD)), rng)
        self._asked += count
        slots, self._spare = self._spare[:count], self._spare[count:]
        return slots

    def _changed(self) -> None:
        self._running = None
        if self._asked:
            self._asked_before, self._asked, self._spare = self._asked, 0, self._spare[:0]

    def _walk(self, count: int, rng: np.random.Generator) -> Array:
        chances = rng.random((len(self._levels), count))
        chances[-1].sort()  # A search in order is three times as quick, and the shuffle below undoes the order.
        prefixes = self._running_sums()
        nodes: Array = prefixes[:-1].searchsorted(chances[-1] * prefixes[-1], side="right")
        for (families, _), chance in zip(reversed(self._steps), chances, strict=False):
            prefixes = _PREFIXES.dot(families.take(nodes, axis=0, mode="clip").T)
            nodes <<= _SHIFT
            nodes += (prefixes[:-1] <= chance * prefixes[-1]).view(np.uint8).sum(axis=0, dtype=np.uint8)
        np.minimum(nodes, len(self.leaves) - 1, out=nodes)
        masses = self.leaves.take(nodes)
        if not masses.all():  # Rounding could step onto a zero, about once in 1e16 draws.
            nodes[masses == 0] = self._walk(int((masses == 0).sum()), rng)
        rng.shuffle(nodes)
        return nodes

    def _running_sums(self) -> Array:
        if self._running is None:
            self._running = self._levels[-1].cumsum()
        return self._running


class CompiledSumTree(SumTree):
    TOP = _FAN

    def set(self, slots: Array, masses: Array) -> None:
        self._changed()
        compiled.kernels.assign(self._nodes, self._starts, slots, masses)

    def _walk(self, count: int, rng: np.random.Generator) -> Array:
        slots = np.empty(count, np.int64)
        compiled.kernels.descend(self._nodes, self._starts, rng.random(len(self._starts) * count), slots)
        return slots


def sum_tree(size: int) -> SumTree:
    return SumTree(size) if compiled.kernels is None else CompiledSumTree(size)
