"""Where a table's ids leap ahead, because it was restored from a backup.

The broker that was backed up went on giving out ids, and live clients may still hold some. So the items of the backup
keep their ids, and later items get ids that no item has had. An update to an item that the restore lost is skipped.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from tensorbroker.protocol import integer
from tensorbroker.wire import Array


class Leaps(list[tuple[int, int]]):
    """Each is an item's number, and what is added to the ids from that item up to the next leap. Both only rise."""

    @classmethod
    def of(cls, listed: Iterable[Sequence[int]]) -> "Leaps":
        return cls((integer("a leap's start", start, least=0), integer("a leap", shift)) for start, shift in listed)

    @property
    def shift(self) -> int:
        """What is added to the ids of new items."""
        return self[-1][1] if self else 0

    def add(self, first: int, end: int, shift: int) -> None:
        """Leaps after the items `first` to `end`, and forgets the leaps that none of those has taken."""
        self.append((end, max(shift, self.shift + 1)))
        while len(self) > 1 and self[1][0] <= first:
            del self[0]

    def shifts_of(self, numbers: Array) -> Array:
        starts, shifts = np.array([(0, 0), *self]).T
        found: Array = shifts[starts[1:].searchsorted(numbers, side="right")]
        return found

    def undo(self, shifted: Array) -> Array:
        """The numbers that shift to these, or -1 for one that was leapt over."""
        starts, shifts = np.array([(0, 0), *self]).T
        run = (starts + shifts)[1:].searchsorted(shifted, side="right")
        numbers = shifted - shifts[run]
        return np.where(numbers < np.append(starts[1:], np.iinfo(np.int64).max)[run], numbers, -1)
