"""Finds the frames that a writer has sent lately, and numbers and compresses the rest.

A hash only finds a candidate: the bytes decide. So this is lossless for any data, and a collision, like a frame that
has been forgotten, costs no more than a second copy.
"""

import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as fingerprint

from tensorbroker.images.codec import Framing, Reel, squeeze, unsqueeze
from tensorbroker.images.shifts import FEWEST_FRAMES, Overlap
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.schema import INT64
from tensorbroker.wire.value import flat_bytes

# Frames are remembered in two generations. One ends when it has spanned enough inserts and frames for the stacks of
# interleaved environments to overlap, or when it has grown too large.
_INSERTS, _FRAMES = 8, 256
_MOST_BYTES, _MOST_FRAMES = 32 << 20, 8192


@dataclass(slots=True, eq=False)
class _Frame:
    number: int
    packed: bytes
    raw: bytes | bytearray | None  # expanded if it is ever a candidate


class Encoded(NamedTuple):
    """A batch, with numbers in place of its frames."""

    columns: list[bytes]
    used: list[list[_Frame]]  # by each reel
    new: list[list[_Frame]]  # those of them that no earlier batch carries
    reels: Sequence[Reel]
    floor: int  # no later batch refers to a frame below this number
    bytes_held: int


def sections(batches: Sequence[Encoded], *, whole: bool) -> list[bytes]:
    """The frames of a message, as they travel: the new ones, or all that it uses."""
    found: list[bytes] = []
    for index, reel in enumerate(batches[0].reels):
        frames = [frame for batch in batches for frame in (batch.used if whole else batch.new)[index]]
        frames = list(dict.fromkeys(frames)) if whole else frames
        lengths = [len(frame.packed) for frame in frames]
        blocks = [frame.packed.ljust(len(frame.packed) + -len(frame.packed) % reel.block, b"\0") for frame in frames]
        found += _int64([frame.number for frame in frames]), _int64(lengths), b"".join(blocks)
    return found


class Deduplicator:
    def __init__(self) -> None:
        self._next = self._floor = self._generation_start = 0
        self._reels: dict[Reel, tuple[dict[int, _Frame], Overlap]] = {}  # with its frames by fingerprint
        self._inserts = self._bytes = 0

    def encode(self, framing: Framing, columns: Sequence[Array], *, continued: bool = False) -> Encoded:
        """`columns` are the table's, perhaps with priorities after them. `continued`: more rows of the last insert."""
        self._inserts += not continued
        self._age()
        numbered: dict[int, bytes] = {}
        used, new, size = [], [], 0
        for reel in framing.reels:
            if reel not in self._reels:
                self._reels[reel] = {}, Overlap()
            before, fields = self._next, [columns[field] for field in reel.fields]
            few = fields[0].nbytes < FEWEST_FRAMES * reel.frame_bytes
            numbers, frames = (self._identify_each if few else self._identify)(fields, reel, framing.compress)
            numbered.update(zip(reel.fields, numbers, strict=True))
            used.append(frames)
            new.append([frame for frame in dict.fromkeys(frames) if frame.number > before])
            size += sum([len(frame.packed) + 64 for frame in new[-1]])
        parts = [numbered.get(index) or column.tobytes() for index, column in enumerate(columns)]
        return Encoded(parts, used, new, framing.reels, self._floor, 2 * (size + sum(map(len, parts))))

    def _identify_each(self, fields: list[Array], reel: Reel, compress: bool) -> tuple[list[bytes], list[_Frame]]:
        """The number of each frame of each field, and those frames. One step has too few of them to call NumPy for."""
        numbers, used = [], []
        for field in fields:
            plain = field.dtype.char == "B" and field.flags.c_contiguous
            data = field.data.cast("B") if plain else flat_bytes(field).data
            frames = self._find(data, range(0, len(data), reel.frame_bytes), reel, compress)
            numbers.append(_int64([frame.number for frame in frames]))
            used += frames
        return numbers, used

    def _identify(self, fields: list[Array], reel: Reel, compress: bool) -> tuple[list[bytes], list[_Frame]]:
        """The same, but it looks up only the frames that are no shifted copy of another in the batch."""
        overlap, size = self._reels[reel][1], reel.frame_bytes
        fields = [flat_bytes(field).reshape(-1, size) for field in fields]
        originals = overlap.originals(fields)
        is_first, frames = originals == np.arange(len(originals)), []
        bounds = list(itertools.pairwise([0, *itertools.accumulate(map(len, fields))]))
        for field, (start, stop) in zip(fields, bounds, strict=True):
            offsets = is_first[start:stop].nonzero()[0] * size
            frames += self._find(field.reshape(-1).data, offsets.tolist(), reel, compress)
        numbers = np.empty(len(originals), INT64.dtype)
        numbers[is_first] = [frame.number for frame in frames]
        by_field = [numbers[originals[start:stop]] for start, stop in bounds]
        if len(frames) > 1.5 * len(set(frames)):
            overlap.learn(by_field)
        return [column.tobytes() for column in by_field], frames

    def _find(self, field: memoryview, offsets: Iterable[int], reel: Reel, compress: bool) -> list[_Frame]:
        known, size, frames = self._reels[reel][0], reel.frame_bytes, []
        for at in offsets:
            data = field[at : at + size]
            frame = known.get(key := fingerprint(data))
            if frame is not None and frame.raw is None:
                frame.raw = unsqueeze(frame.packed, size)
            if frame is None or not (frame.raw and frame.raw.startswith(data)):  # which is a memcmp
                packed = squeeze(data) if compress else data.tobytes()
                self._next += 1
                self._bytes += size
                frame = known[key] = _Frame(self._next, packed, packed if len(packed) == size else None)
            frames.append(frame)
        return frames

    def _age(self) -> None:
        frames = self._next - self._generation_start
        if (self._inserts > _INSERTS and frames >= _FRAMES) or self._bytes >= _MOST_BYTES or frames >= _MOST_FRAMES:
            self._floor, self._generation_start = self._generation_start + 1, self._next
            for known, _ in self._reels.values():
                for key in [key for key, frame in known.items() if frame.number < self._floor]:
                    known.pop(key).raw = None  # a write that is still on its way needs only the packed bytes
            self._inserts = self._bytes = 0


def _int64(numbers: list[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)
