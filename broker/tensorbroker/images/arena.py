"""The images of one group of fields, packed into pages.

Each page knows the last item that uses any of its images, and is free once that item is evicted. Pages are freed in
any order, so an image that a stuck environment keeps using holds one page, and not all that came after it.
An address holds an image's first block and its length.
"""

from typing import NamedTuple

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded
from tensorbroker.images.codec import ImageGroup, Images
from tensorbroker.wire import Array
from tensorbroker.wire.gather import take_rows

LENGTH_BITS = 27
_LARGEST_PAGE = 1 << 20


class Placement(NamedTuple):
    """Where some images would go. Nothing has changed until it is committed."""

    images: Images
    runs: list[tuple[int, int, int]]  # Each is a first block in the arena, then a range of blocks in `images`.
    addresses: Array
    growth: int  # The arena grows by so many bytes.
    first: int  # The items before this one must be evicted to make room.


class Arena:
    """Pages that may grow to `limit` bytes, of which `share` are this group's fair part. The loop's thread owns it."""

    def __init__(self, group: ImageGroup, slots: int, images_per_item: int, limit: int, share: int) -> None:
        self.group = group
        image_blocks = -(-group.image_bytes // group.block)
        padded = image_blocks * group.block
        # Pages are small beside the table, and hold a whole number of images that do not compress.
        images_per_page = max(1, min(max(4, min(8 * slots, _LARGEST_PAGE) // padded), share // (16 * padded)))
        self._page_blocks = images_per_page * image_blocks
        self.page_bytes = images_per_page * padded
        pages = min(limit // self.page_bytes, 4 * slots * images_per_item // images_per_page + 1024)
        self.blocks = reserve(pages, self._page_blocks, group.block)
        self._last_use = np.zeros(0, np.int64)  # This has the last item that uses each page.
        self._cursor = self._room = 0  # These are the next block to fill, and the blocks left in its page.

    @property
    def bytes(self) -> int:
        return len(self._last_use) * self.page_bytes

    def live_bytes(self, first: int) -> int:
        live = self._last_use >= first
        unfilled = self._room if self._room and live[self._cursor // self._page_blocks] else 0
        return int(live.sum()) * self.page_bytes - unfilled * self.group.block

    def place(self, images: Images, keep: Array, first: int, allowance: int) -> Placement | None:
        """Plans room for images, growing by `allowance` bytes at most, and sparing the addresses in `keep`."""
        starts, cuts, room = images.starts(), [0], self._room
        while cuts[-1] < len(images.lengths):
            cuts.append(int(starts.searchsorted(starts[cuts[-1]] + room, side="right")) - 1)
            room = self._page_blocks
        needed = len(cuts) - 2  # So many pages are needed beyond the one that is being filled.
        pages, grown = self._choose(needed, keep, first, allowance, filling=cuts[1] > 0) if needed > 0 else ([], 0)
        if len(pages) + grown < needed:
            return None
        first = max([first, *(self._last_use[pages] + 1).tolist()])
        pages += range(len(self._last_use), len(self._last_use) + grown)
        targets = [self._cursor, *(page * self._page_blocks for page in pages)]
        spans = zip(targets, cuts, cuts[1:], strict=False)
        runs = [(at, int(starts[low]), int(starts[high])) for at, low, high in spans]
        shifts = np.repeat([at - low for at, low, _ in runs], np.diff(cuts)).astype(np.int64)
        addresses = (starts[:-1] + shifts) << LENGTH_BITS | images.lengths
        return Placement(images, runs, addresses, grown * self.page_bytes, first)

    def commit(self, placement: Placement, used: Array, last_item: int) -> None:
        """Stores the images, and notes that they and the addresses in `used` live as long as `last_item`."""
        if placement.growth:
            self._last_use = np.append(self._last_use, np.zeros(placement.growth // self.page_bytes, np.int64))
        for at, low, high in placement.runs:
            if high > low:
                self.blocks[at : at + high - low] = placement.images.blocks[low:high]
                self._last_use[at // self._page_blocks] = last_item
                self._cursor = at + high - low
                self._room = -self._cursor % self._page_blocks
        self._last_use[self._pages(used)] = last_item

    def read(self, addresses: Array) -> Images:
        """Copies of some images, numbered by their first blocks here."""
        starts, lengths = addresses >> LENGTH_BITS, lengths_of(addresses)
        return Images(starts, lengths, take_runs(self.blocks, starts, lengths))

    def growth_for(self, images: Images, first: int) -> int:
        """The bytes that `restore` would add."""
        if (images.numbers < 0).any():
            raise Invalid("a frame lies before the start of its arena")
        end = int((images.numbers.astype(float) + np.diff(images.starts())).max(initial=0))
        if end > len(self.blocks):
            raise LimitExceeded(f"frames reach to {end * self.group.block:,} bytes, of {self.blocks.nbytes:,} allowed")
        return max(-(-end // self._page_blocks) - len(self._last_use), 0) * self.page_bytes

    def restore(self, images: Images, first: int, last_item: int) -> Array:
        """Puts images back where `read` found them, in an earlier run, and returns their addresses.

        So they are shared, and fill the arena, exactly as they did. That run's pages may have had another size.
        """
        self._last_use = np.append(self._last_use, np.full(self.growth_for(images, first) // self.page_bytes, -1))
        counts = np.diff(images.starts())
        self.blocks[run_indices(images.numbers, counts)] = images.blocks
        for blocks in images.numbers, images.numbers + counts - 1:
            self._last_use[blocks // self._page_blocks] = last_item
        addresses: Array = images.numbers << LENGTH_BITS | images.lengths
        return addresses

    def gather_raw(self, addresses: Array, out: Array) -> None:
        """Copies images into `out`. The group must not be compressed, so that a block is an image."""
        rows = out.reshape(-1).view(np.uint8).reshape(-1, self.group.block)
        take_rows(self.blocks, addresses.reshape(-1) >> LENGTH_BITS, rows)

    def _choose(self, count: int, keep: Array, first: int, allowance: int, *, filling: bool) -> tuple[list[int], int]:
        """Pages to reuse, and how many to add: first the free ones, then new ones, then the longest unused."""
        spared = np.zeros(len(self._last_use), bool)
        spared[self._pages(keep)] = True
        if filling:
            spared[self._cursor // self._page_blocks] = True
        free = np.flatnonzero((self._last_use < first) & ~spared)[:count]
        unused = len(self.blocks) // self._page_blocks - len(self._last_use)
        grown = max(min(count - len(free), allowance // self.page_bytes, unused), 0)
        if len(free) + grown == count:
            return free.tolist(), grown
        others = np.flatnonzero(~spared)
        return others[self._last_use[others].argsort(kind="stable")[: count - grown]].tolist(), grown

    def _pages(self, addresses: Array) -> Array:
        pages: Array = (addresses >> LENGTH_BITS) // self._page_blocks
        return pages


def lengths_of(addresses: Array) -> Array:
    return addresses & ((1 << LENGTH_BITS) - 1)


def take_runs(blocks: Array, starts: Array, lengths: Array) -> Array:
    """The blocks of several images, end to end."""
    return blocks.take(run_indices(starts, -(-lengths // blocks.shape[1])), axis=0, mode="clip")


def run_indices(starts: Array, counts: Array) -> Array:
    indices: Array = np.repeat(starts - (counts.cumsum() - counts), counts)
    indices += np.arange(len(indices))
    return indices


def reserve(pages: int, page_blocks: int, block: int) -> Array:
    """Reserves address space only. The system supplies a page when it is first written."""
    while True:
        try:
            return np.empty((pages * page_blocks, block), np.uint8)
        except MemoryError:
            pages //= 2
