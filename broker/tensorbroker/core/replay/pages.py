"""A table's items in order, a page at a time, for `scan`, `save` and `tensorbroker inspect`.

A page has the items' ids, their priorities if the table has any, their columns with any marks, and their images.
"""

from itertools import chain

import numpy as np

from tensorbroker.core.replay.leaps import Leaps
from tensorbroker.core.replay.selectors import Selector
from tensorbroker.core.replay.storage import Storage, value_of
from tensorbroker.images.codec import section_sizes
from tensorbroker.protocol import Reply

LARGEST_PAGE = 16 << 20
_MOST_ROWS, _MOST_IMAGES = 1 << 18, 1 << 16  # A page of more, however small they are, would hold up the loop.


def page(storage: Storage, selector: Selector, first_id: int, leaps: Leaps, start: int, stop: int, size: int) -> Reply:
    """The first of items `start` to `stop`, which must be there, and as many as `fitting` allows."""
    numbers = np.arange(start, stop := start + fitting(storage, start, stop, size))
    (columns, images), priorities = storage.export(start, stop), selector.priorities_of(numbers)
    ids = numbers + first_id + (leaps.shifts_of(numbers) if leaps else 0)
    arrays = [ids, *([] if priorities is None else [priorities]), *columns, *chain(*images)]
    return Reply({"count": len(numbers), "next": stop, "sections": section_sizes(images)}, [value_of(arrays)])


def fitting(storage: Storage, start: int, stop: int, size: int) -> int:
    """How many of items `start` to `stop` make a page: at least one, and about `size` bytes at most."""
    count = min(stop - start, _MOST_ROWS, size * len(storage) // (storage.stored_bytes + 16 * len(storage)))
    if groups := storage.codec.groups:
        count = min(
            count, _MOST_IMAGES // sum(storage.columns[field].shape[0] for each in groups for field in each.fields)
        )
        while (
            count > 1 and storage.packed_bytes(np.arange(start, start + count) % storage.slots, images=True) > 2 * size
        ):
            count //= 2
    return max(count, 1)
