"""Small inserts that a table has taken, and will write to its storage together before anyone reads it.

Writing one costs the same few dozen calls of NumPy whatever its size, which for a slow writer is most of its cost.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tensorbroker.core.replay.episodes import Writers
from tensorbroker.protocol import Session
from tensorbroker.protocol.settings import are_plainly_sound
from tensorbroker.wire import FLOAT64, Array, Column, Frame, Value
from tensorbroker.wire.schema import arranged
from tensorbroker.wire.value import ArraySpec

_LARGEST, _MOST_BYTES, _MOST_INSERTS = 32 << 10, 256 << 10, 64


class Staging:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.count = self._bytes = 0
        self._forms = list(columns), [*columns, FLOAT64]  # These are without priorities, and with them.
        self._parts: dict[tuple[bool, int], tuple[list[ArraySpec], int]] = {}  # Where the columns of such inserts lie.
        self._inserts: list[tuple[bool, int, Value, Session]] = []

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_BYTES or len(self._inserts) >= _MOST_INSERTS

    def add(self, value: Value, count: int, prioritized: bool, writer: Session) -> bool:
        """Takes an insert if it is small, and so plainly sound that writing it cannot fail."""
        if not 0 < value.size <= _LARGEST or value.segment or len(value.frames) > 1:
            return False
        if (found := self._parts.get((prioritized, count))) is None:
            found = arranged(tuple(self._forms[prioritized]), count)
        if value.size != found[1]:
            return False
        if prioritized and not are_plainly_sound(value.frames[0][-8 * count :]):
            return False
        self._parts[prioritized, count] = found
        self._inserts.append((prioritized, count, value, writer))
        self.count += count
        self._bytes += value.size
        return True

    def take(self) -> Iterator[tuple[list[Array], Array | None, Writers]]:
        """Empties it. Yields the columns of each run of inserts, their priorities, and their writers."""
        inserts, self._inserts, self.count, self._bytes = self._inserts, [], 0, 0
        for prioritized, alike in itertools.groupby(inserts, lambda insert: insert[0]):
            columns, total, writers = self._forms[prioritized], 0, []
            pieces: list[list[Frame]] = [[] for _ in columns]
            for _, count, value, writer in alike:
                writers.append((writer, count))
                total, data = total + count, value.frames[0]
                for column, (offset, _, _, size) in zip(pieces, self._parts[prioritized, count][0], strict=True):
                    column.append(data[offset : offset + size])
            joined = zip(columns, map(b"".join, pieces), strict=True)
            arrays: list[Array] = [np.ndarray((total, *column.shape), column.dtype, data) for column, data in joined]
            priorities = arrays.pop() if prioritized else None
            yield arrays, priorities, writers
        self._parts.clear()
