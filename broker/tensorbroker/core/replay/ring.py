"""Preallocated columns, written in a circle.

An item's narrow fields lie side by side, as one record, so that sampling it costs one trip to memory and not one for
each field. Wide fields have arrays of their own, from which a batch is gathered with a single copy.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorbroker.core.replay import compiled
from tensorbroker.wire import Array, Column
from tensorbroker.wire.gather import take_rows

_NARROW = 256  # A field of up to so many bytes lies in the record.


def spans(start: int, stop: int, slots: int) -> Iterator[tuple[slice, slice]]:
    """The one or two runs of slots that items `start` to `stop` lie in, each with its rows among those items.

    Of more items than there are slots, only the last have a place.
    """
    number = max(start, stop - slots)
    while number < stop:
        slot = number % slots
        length = min(stop - number, slots - slot)
        yield slice(slot, slot + length), slice(number - start, number - start + length)
        number += length


class Ring:
    def __init__(self, columns: Sequence[Column], slots: int) -> None:
        self.slots, self._form = slots, columns
        narrow = {index: column.nbytes for index, column in enumerate(columns) if 0 < column.nbytes <= _NARROW}
        # Narrow fields are typed as opaque bytes, so that NumPy moves each with one memcpy.
        self._narrow = [(index, str(index), np.dtype((np.void, width))) for index, width in narrow.items()]
        self._record = np.dtype([(name, opaque) for _, name, opaque in self._narrow])
        self._records = np.empty(slots, self._record)
        self._rows = np.ndarray((slots, self._record.itemsize), np.uint8, self._records)
        self._wide = {
            index: np.empty((slots, *column.shape), column.dtype)
            for index, column in enumerate(columns)
            if index not in narrow
        }

    def write(self, start: int, batch: Sequence[Array]) -> None:
        for slots, rows in spans(start, start + len(batch[0]), self.slots):
            records = self._records[slots]
            for index, name, opaque in self._narrow:
                records[name] = np.frombuffer(np.ascontiguousarray(batch[index][rows]), opaque)
            for index, column in self._wide.items():
                column[slots] = batch[index][rows]

    def assign(self, index: int, slots: Array, rows: Array) -> None:
        """Overwrites one column at these slots. Of duplicate slots, the last wins."""
        if index in self._wide:
            self._wide[index][slots] = rows
        else:
            field = self._records[str(index)]
            field[slots] = np.frombuffer(np.ascontiguousarray(rows), field.dtype)

    def column(self, index: int, slots: Array) -> Array:
        """A copy of one column's rows at these slots."""
        dtype, shape, _ = self._form[index]
        rows = (self._wide[index] if index in self._wide else self._records[str(index)])[slots]
        return np.ndarray((len(slots), *shape), dtype, rows)

    def take(self, slots: Array, outs: Sequence[Array | None] | None = None) -> list[Array]:
        """Each column's rows at these slots: in its contiguous `outs`, or in a new array where it has none."""
        found = [
            np.empty((len(slots), *column.shape), column.dtype) if out is None else out
            for column, out in zip(self._form, outs or [None] * len(self._form), strict=True)
        ]
        if self._narrow:
            records = self._gather(slots)
            for index, name, opaque in self._narrow:
                np.ndarray(len(slots), opaque, found[index])[...] = records[name]
        for index, column in self._wide.items():
            take_rows(column, slots, found[index])
        return found

    def _gather(self, slots: Array) -> Array:
        if compiled.kernels is None:
            return self._records.take(slots, mode="clip")
        records = np.empty(len(slots), self._record)
        compiled.kernels.gather(self._rows, slots, np.ndarray((len(slots), self._record.itemsize), np.uint8, records))
        return records
