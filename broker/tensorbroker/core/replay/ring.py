"""Preallocated columns, written in a circle."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.schema import Column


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
        self.slots = slots
        self.columns = [np.empty((slots, *column.shape), column.dtype) for column in columns]

    def write(self, start: int, batch: Sequence[Array]) -> None:
        for slots, rows in spans(start, start + len(batch[0]), self.slots):
            for column, source in zip(self.columns, batch, strict=True):
                column[slots] = source[rows]
