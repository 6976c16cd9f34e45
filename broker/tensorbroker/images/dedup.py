"""Finds the images that a writer has sent lately, and numbers and compresses the rest.

A hash only finds a candidate: the bytes decide. So this is lossless for any data, and a collision, like an image that
has been forgotten, costs no more than a second copy.
"""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as fingerprint

from tensorbroker.images.codec import ImageCodec, ImageGroup, compress_image, decompress_image
from tensorbroker.images.shifts import FEWEST_IMAGES, ShiftFinder
from tensorbroker.wire import INT64, Array, flat_bytes

# Images are remembered in two generations. A generation ends when it has spanned enough inserts and images for the
# stacks of interleaved environments to overlap, or when it has grown too large.
_INSERTS, _IMAGES = 8, 256
_MOST_BYTES, _MOST_IMAGES = 32 << 20, 8192
_ONE = struct.Struct("<q").pack


@dataclass(slots=True, eq=False)
class _Image:
    number: int
    packed: bytes
    raw: bytes | bytearray | None  # Most images are expanded only when they become candidates.


class Encoded(NamedTuple):
    """A batch, with numbers in place of its images. `used` and `new` have a list for each group."""

    columns: list[bytes]
    used: list[list[_Image]]
    new: list[list[_Image]]  # No earlier batch carries these images.
    groups: Sequence[ImageGroup]
    floor: int  # No later batch refers to an image below this number.
    bytes_held: int


def sections(batches: Sequence[Encoded], *, whole: bool) -> list[bytes]:
    """The images of a message, as they travel: the new ones, or with `whole` all that the message uses."""
    found: list[bytes] = []
    for index, group in enumerate(batches[0].groups):
        images = [image for batch in batches for image in (batch.used if whole else batch.new)[index]]
        images = list(dict.fromkeys(images)) if whole else images
        lengths = [len(image.packed) for image in images]
        blocks = [image.packed.ljust(len(image.packed) + -len(image.packed) % group.block, b"\0") for image in images]
        found += _int64([image.number for image in images]), _int64(lengths), b"".join(blocks)
    return found


class Deduplicator:
    """The images that one writer has sent lately. They are numbered from `first + 1`. One thread uses it at a time."""

    def __init__(self, first: int = 0) -> None:
        self._next = self._floor = self._generation_start = first
        self._known = defaultdict[ImageGroup, dict[int, _Image]](dict)  # Each group's images, by their fingerprints.
        self._shifts = defaultdict[ImageGroup, ShiftFinder](ShiftFinder)
        self._new: list[_Image] = []  # The group in hand has gained these images.
        self._inserts = self._bytes = 0

    def encode(self, codec: ImageCodec, columns: Sequence[Array], *, continued: bool = False) -> Encoded:
        """`columns` are the table's, perhaps with priorities after them. `continued` rows extend the last insert."""
        self._inserts += not continued
        self._age()
        packed = codec.packed
        parts = [b"" if index in packed else column.tobytes() for index, column in enumerate(columns)]
        used, new, size = [], [], 0
        for group in codec.groups:
            self._new, fields = [], [columns[field] for field in group.fields]
            if group.ragged:
                numbers, images = self._number_values(fields)
            elif fields[0].nbytes < FEWEST_IMAGES * group.image_bytes:
                numbers, images = self._identify_each(fields, group, codec.compress)
            else:
                numbers, images = self._identify(fields, group, codec.compress)
            for field, column in zip(group.fields, numbers, strict=False):
                parts[field] = column
            for image in self._new:
                size += len(image.packed) + 64
            used.append(images)
            new.append(self._new)
        return Encoded(parts, used, new, codec.groups, self._floor, 2 * (size + sum(map(len, parts))))

    def _number_values(self, fields: list[Array]) -> tuple[list[bytes], list[_Image]]:
        """Numbers the values of the ragged fields item by item, and looks for no repeats among them."""
        first, width = self._next + 1, len(fields)
        values = itertools.chain.from_iterable(zip(*fields, strict=True))
        images = [_Image(number, value, None) for number, value in enumerate(values, first)]
        self._next, self._new = self._next + len(images), images
        return [_int64(range(first + index, self._next + 1, width)) for index in range(width)], images

    def _identify_each(
        self, fields: list[Array], group: ImageGroup, compress: bool
    ) -> tuple[list[bytes], list[_Image]]:
        """The numbers of each field's images, and the images. One step has too few images to be worth NumPy."""
        numbers, used = [], []
        for field in fields:
            plain = field.dtype.char == "B" and field.flags.c_contiguous
            data = field.data.cast("B") if plain else flat_bytes(field).data
            offsets = range(0, len(data), group.image_bytes)
            images = self._find(data, offsets, group, compress, will_recur=len(offsets) > 1)
            numbers.append(_int64([image.number for image in images]))
            used += images
        return numbers, used

    def _identify(self, fields: list[Array], group: ImageGroup, compress: bool) -> tuple[list[bytes], list[_Image]]:
        """Like `_identify_each`, but skips each image that is a shifted copy of another in the batch."""
        shifts, size = self._shifts[group], group.image_bytes
        fields = [flat_bytes(field).reshape(-1, size) for field in fields]
        originals = shifts.originals(fields)
        is_first, images = originals == np.arange(len(originals)), []
        bounds = list(itertools.pairwise([0, *itertools.accumulate(map(len, fields))]))
        for field, (start, stop) in zip(fields, bounds, strict=True):
            offsets = is_first[start:stop].nonzero()[0] * size
            images += self._find(field.reshape(-1).data, offsets.tolist(), group, compress)
        numbers = np.empty(len(originals), INT64.dtype)
        numbers[is_first] = [image.number for image in images]
        by_field = [numbers[originals[start:stop]] for start, stop in bounds]
        if len(images) > 1.5 * len(set(images)):
            shifts.learn(by_field)
        return [column.tobytes() for column in by_field], images

    def _find(
        self, field: memoryview, offsets: Iterable[int], group: ImageGroup, compress: bool, *, will_recur: bool = False
    ) -> list[_Image]:
        """The image at each offset. One that `will_recur`, as a stack's does, is cheaper to copy than to expand."""
        known, size, images = self._known[group], group.image_bytes, []
        for at in offsets:
            data = field[at : at + size]
            image = known.get(key := fingerprint(data))
            if image is not None and image.raw is None:
                image.raw = decompress_image(image.packed, size)
            if image is None or not (image.raw and image.raw.startswith(data)):  # This compares with memcmp.
                packed = compress_image(data) if compress else data.tobytes()
                self._next += 1
                self._bytes += size
                raw = packed if len(packed) == size else data.tobytes() if will_recur else None
                image = known[key] = _Image(self._next, packed, raw)
                self._new.append(image)
            images.append(image)
        return images

    def _age(self) -> None:
        images = self._next - self._generation_start
        if (self._inserts > _INSERTS and images >= _IMAGES) or self._bytes >= _MOST_BYTES or images >= _MOST_IMAGES:
            self._floor, self._generation_start = self._generation_start + 1, self._next
            for known in self._known.values():
                for key in [key for key, image in known.items() if image.number < self._floor]:
                    known.pop(key).raw = None  # A write that is still on its way needs only the packed bytes.
            self._inserts = self._bytes = 0


def _int64(numbers: Sequence[int]) -> bytes:
    return _ONE(*numbers) if len(numbers) == 1 else struct.pack(f"<{len(numbers)}q", *numbers)
