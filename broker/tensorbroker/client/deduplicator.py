"""Finds the frames that a writer has sent lately, and numbers and compresses the rest.

A hash only finds a candidate: the bytes decide. So this is lossless for any data, and a collision, like a frame that
has been forgotten, costs no more than a second copy.
"""

import array
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest as fingerprint

from tensorbroker.client.overlap import Overlap
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.framing import Framing, Reel, squeeze, unsqueeze
from tensorbroker.wire.schema import INT64
from tensorbroker.wire.value import flat_bytes

# Frames are remembered in two generations. One ends when it has spanned enough inserts and frames for the stacks of
# interleaved environments to overlap, or when it has grown too large.
_INSERTS, _FRAMES = 8, 256
_MOST_BYTES, _MOST_FRAMES = 32 << 20, 8192


class _Frame:
    __slots__ = ("length", "number", "packed", "raw", "size")

    def __init__(self, number: int, data: memoryview, reel: Reel, compress: bool) -> None:
        packed = squeeze(data) if compress else data.tobytes()
        self.number, self.size, self.length = number, len(data), len(packed)
        self.packed = packed + bytes(-len(packed) % reel.block)
        self.raw = self.packed if self.length == self.size else None  # else expanded if it is ever a candidate

    def equals(self, data: memoryview) -> bool:
        if self.raw is None:
            self.raw = unsqueeze(self.packed[: self.length], self.size)
        return self.size == len(data) and self.raw.startswith(data)  # which is a memcmp


class Encoded:
    """A batch as bytes. It carries its new frames, and can be made to carry all of them."""

    def __init__(self, columns: list[bytes], used: list[list[_Frame]], new: list[list[_Frame]], floor: int) -> None:
        self.floor = floor  # no later batch refers to a frame below this number
        self.parts = columns + _sections(new)
        self.sections = len(self.parts) - len(columns)
        self.bytes_held = 2 * sum(map(len, self.parts))
        self._columns, self._used = columns, used

    def whole(self) -> list[bytes]:
        return self._columns + _sections(self._used)


class Deduplicator:
    def __init__(self) -> None:
        self._next = self._floor = self._generation_start = 0
        self._known: dict[int, _Frame] = {}  # by fingerprint
        self._overlaps: defaultdict[Reel, Overlap] = defaultdict(Overlap)
        self._inserts = self._bytes = 0

    def encode(self, framing: Framing, columns: Sequence[Array], *, continued: bool = False) -> Encoded:
        """`columns` are the table's, perhaps with priorities after them. `continued`: more rows of the last insert."""
        self._inserts += not continued
        self._age()
        parts = list(columns)
        used: list[list[_Frame]] = []
        new: list[list[_Frame]] = []
        for reel in framing.reels:
            before = self._next
            fields = [flat_bytes(columns[field]).reshape(-1, reel.frame_bytes) for field in reel.fields]
            numbers, frames = self._identify(fields, reel, framing.compress)
            used.append(frames)
            new.append([frame for frame in frames if frame.number > before])
            for field, column in zip(reel.fields, numbers, strict=True):
                parts[field] = column
        return Encoded([part.tobytes() for part in parts], used, new, self._floor)

    def _identify(self, fields: list[Array], reel: Reel, compress: bool) -> tuple[list[Array], list[_Frame]]:
        """The number of each frame of each field, and those frames, once each."""
        overlap, size = self._overlaps[reel], reel.frame_bytes
        originals = overlap.originals(fields)
        is_first, frames = originals == np.arange(len(originals)), []
        bounds = list(itertools.pairwise([0, *itertools.accumulate(map(len, fields))]))
        for field, (start, stop) in zip(fields, bounds, strict=True):
            data, offsets = field.reshape(-1).data, is_first[start:stop].nonzero()[0] * size
            frames += [self._find(data[at : at + size], reel, compress) for at in offsets.tolist()]
        numbers = np.empty(len(originals), INT64.dtype)
        numbers[is_first] = [frame.number for frame in frames]
        by_field, distinct = [numbers[originals[start:stop]] for start, stop in bounds], list(dict.fromkeys(frames))
        if len(frames) > 1.5 * len(distinct):
            overlap.learn(by_field)
        return by_field, distinct

    def _find(self, data: memoryview, reel: Reel, compress: bool) -> _Frame:
        key = fingerprint(data)
        frame = self._known.get(key)
        if frame is None or not frame.equals(data):
            self._next += 1
            self._bytes += len(data)
            frame = self._known[key] = _Frame(self._next, data, reel, compress)
        return frame

    def _age(self) -> None:
        frames = self._next - self._generation_start
        if (self._inserts > _INSERTS and frames >= _FRAMES) or self._bytes >= _MOST_BYTES or frames >= _MOST_FRAMES:
            self._floor, self._generation_start = self._generation_start + 1, self._next
            for key in [key for key, frame in self._known.items() if frame.number < self._floor]:
                self._known.pop(key).raw = None  # a write that is still on its way needs only the packed bytes
            self._inserts = self._bytes = 0


def _sections(reels: list[list[_Frame]]) -> list[bytes]:
    sections = []
    for frames in reels:
        sections += [
            array.array("q", [frame.number for frame in frames]).tobytes(),
            array.array("q", [frame.length for frame in frames]).tobytes(),
            b"".join([frame.packed for frame in frames]),
        ]
    return sections
