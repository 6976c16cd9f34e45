"""Finds the images that repeat within one batch, a whole field at a time.

In stacks and sequences, a field's images are mostly its own, or another field's, shifted by some fixed number of
places. That shift is learned from one batch and tried on the next. A shift is only a guess, checked byte for byte,
and what it misses is found by hash.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorbroker.wire import Array

FEWEST_IMAGES = 12  # With fewer images, NumPy's overhead outweighs the hashing that it saves.
_PROBES = 4  # A shift is guessed from this many images, and this many copies of each.


class _Shift(NamedTuple):
    source: int  # The source is an earlier field, or the same field with a positive `by`.
    by: int

    def align(self, field: Array, source: Array) -> tuple[int, Array, Array]:
        """The index in `field` at which it starts to overlap the shifted `source`, and the overlap in each."""
        start = max(self.by, 0)
        stop = max(min(len(field), len(source) + self.by), start)
        return start, field[start:stop], source[start - self.by : stop - self.by]


class ShiftFinder:
    """The shift last learned for each field of one group. It belongs to one `Deduplicator`."""

    def __init__(self) -> None:
        self._shifts: dict[int, _Shift] = {}

    def originals(self, fields: Sequence[Array]) -> Array:
        """For each image, counted through all the fields, the index of an earlier copy, or its own.

        A field has a row of bytes for each image.
        """
        offsets = [0, *itertools.accumulate(map(len, fields))]
        found = np.arange(offsets[-1])
        words = np.uint8 if fields[0].shape[1] % 8 else np.uint64
        for index, shift in list(self._shifts.items()):
            start, mine, theirs = shift.align(fields[index].view(words), fields[shift.source].view(words))
            if len(mine) >= FEWEST_IMAGES:
                same, at = (mine == theirs).all(axis=1), offsets[index] + start
                found[at : at + len(same)] -= same * (offsets[index] - offsets[shift.source] + shift.by)
                if 4 * np.count_nonzero(same) < len(same):
                    del self._shifts[index]
        while ((further := found[found]) != found).any():  # This follows each chain of copies to its start.
            found = further
        return found

    def learn(self, fields: Sequence[Array]) -> None:
        """Takes each field's best shift from a batch, given the numbers of its images."""
        for index, numbers in enumerate(fields):
            best = 0
            for shift in _candidates(fields, index) if len(numbers) >= FEWEST_IMAGES else ():
                _, mine, theirs = shift.align(numbers, fields[shift.source])
                if (matches := int(np.count_nonzero(mine == theirs))) > best:
                    best, self._shifts[index] = matches, shift


def _candidates(fields: Sequence[Array], index: int) -> set[_Shift]:
    """The shifts that would explain some images from the middle of a field."""
    middle, found = len(fields[index]) // 2, set[_Shift]()
    for probe, source in itertools.product(range(middle, middle + _PROBES), range(index + 1)):
        earlier = fields[source][:probe] if source == index else fields[source]
        copies = np.flatnonzero(earlier == fields[index][probe])[-_PROBES:]
        found.update(_Shift(source, probe - copy) for copy in copies.tolist())
    return found
