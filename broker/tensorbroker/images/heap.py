"""The values of a table's ragged fields. It stands in for an `Arena`, with the same methods and addresses.

No two items share a value, so values are freed in the order in which they came. They lie end to end in a log that
never wraps, and one may span many pages. A page table maps that log to memory, and the oldest page is the next reused.
"""

import numpy as np

from tensorbroker._errors import LimitExceeded
from tensorbroker.images.arena import LENGTH_BITS, Placement, lengths_of, reserve, run_indices
from tensorbroker.images.codec import ImageGroup, Images
from tensorbroker.wire import Array

_LARGEST_SHIFT = 11  # A page has at most two to this power of blocks.
_ADDRESSABLE = (1 << (63 - LENGTH_BITS)) - 1  # An address keeps these bits of a block's place in the log.


class Heap:
    """Pages that may grow to `limit` bytes, of which `share` are this group's fair part. The loop's thread owns it."""

    def __init__(self, group: ImageGroup, limit: int, share: int) -> None:
        self.group = group
        self._shift = min(max(share // (128 * group.block), 0).bit_length(), _LARGEST_SHIFT)
        self.page_bytes = group.block << self._shift
        # After a restart, the same values may begin elsewhere in a page, and so need one more.
        self._blocks = reserve(max(limit, 0) // self.page_bytes + 2, 1 << self._shift, group.block)
        entries = 1 << (len(self._blocks) >> self._shift).bit_length()
        # These have each page's place in memory, and the last item that uses it. They are indexed modulo their length.
        self._places, self._last_use, self._mask = np.zeros(entries, np.int64), np.zeros(entries, np.int64), entries - 1
        self._oldest = self._cursor = 0  # These are the first page that is in memory, and the next block to fill.

    @property
    def bytes(self) -> int:
        return (self._pages_to(self._cursor) - self._oldest) * self.page_bytes

    def live_bytes(self, first: int) -> int:
        live = int((self._last_use[self._entries(self._oldest, self._pages_to(self._cursor))] >= first).sum())
        return max(live * self.page_bytes - -self._cursor * self.group.block % self.page_bytes, 0)

    def place(self, values: Images, keep: Array, first: int, allowance: int) -> Placement | None:
        """Plans room for values: first in free pages, then in new ones, then in the oldest. There is none to `keep`."""
        end = self._pages_to(self._cursor)
        needed = self._pages_to(self._cursor + len(values.blocks)) - end
        oldest = self._last_use[self._entries(self._oldest, min(self._oldest + needed, self._cursor >> self._shift))]
        unused = (len(self._blocks) >> self._shift) - (end - self._oldest)
        grown = max(min(needed - int((oldest < first).sum()), allowance // self.page_bytes, unused), 0)
        if needed - grown > len(oldest):
            return None
        first = max(first, int(oldest[: needed - grown].max(initial=-1)) + 1)
        addresses = ((values.starts()[:-1] + self._cursor) & _ADDRESSABLE) << LENGTH_BITS | values.lengths
        return Placement(values, [], addresses, grown * self.page_bytes, first)

    def commit(self, placement: Placement, used: Array, last_item: int) -> None:
        """Stores the values. They come item by item, and end with those of `last_item`."""
        values, start, grown = placement.images, self._cursor, placement.growth // self.page_bytes
        self._cursor += len(values.blocks)
        end, new_end = self._pages_to(start), self._pages_to(self._cursor)
        added, reused = np.arange(grown) + (end - self._oldest), new_end - end - grown
        recycled = self._places[self._entries(self._oldest, self._oldest + reused)]
        self._places[self._entries(end, new_end)] = np.concatenate([recycled, added])
        self._oldest += reused
        self._blocks[self._located(np.arange(start, self._cursor))] = values.blocks
        pages = np.arange(start >> self._shift, new_end)
        later = len(values.lengths) - (values.starts()[:-1] + start).searchsorted((pages + 1) << self._shift)
        self._last_use[pages & self._mask] = last_item - later // len(self.group.fields)

    def read(self, addresses: Array) -> Images:
        lengths = lengths_of(addresses)
        blocks = self._located(run_indices(addresses >> LENGTH_BITS, -(-lengths // self.group.block)))
        return Images(np.arange(len(lengths)), lengths, self._blocks.take(blocks, axis=0, mode="clip"))

    def growth_for(self, values: Images, first: int) -> int:
        """The bytes that `restore` would add."""
        return self._place_again(values, first).growth

    def restore(self, values: Images, first: int, last_item: int) -> Array:
        """Stores an earlier run's values without evicting anything, and returns their addresses."""
        placement = self._place_again(values, first)
        self.commit(placement, placement.addresses, last_item)
        return placement.addresses

    def _place_again(self, values: Images, first: int) -> Placement:
        placement = self.place(values, values.numbers[:0], first, self._blocks.nbytes)
        if placement is None or placement.first > first:
            raise LimitExceeded(f"its ragged fields take more than the {self._blocks.nbytes:,} bytes allowed")
        return placement

    def _pages_to(self, block: int) -> int:
        return -(-block >> self._shift)

    def _entries(self, start: int, stop: int) -> Array:
        return np.arange(start, stop) & self._mask

    def _located(self, blocks: Array) -> Array:
        """Where some blocks of the log lie in memory."""
        pages: Array = self._places.take((blocks >> self._shift) & self._mask)
        return pages << self._shift | blocks & ((1 << self._shift) - 1)
