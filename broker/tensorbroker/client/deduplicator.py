"""Finds the frames that a writer has sent lately, and numbers and compresses the rest.

A hash only finds a candidate: the bytes decide. So this is lossless for any data, and a collision, like a frame that
has been forgotten, costs no more than a second copy.
"""

import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest as fingerprint

from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.framing import Framing, Reel, squeeze
from tensorbroker.wire.value import flat_bytes

# Frames are remembered in two generations. One ends when it has spanned enough inserts and frames for the stacks of
# interleaved environments to overlap, or when it has grown too large.
_INSERTS, _FRAMES = 8, 256
_MOST_BYTES, _MOST_FRAMES = 32 << 20, 8192


class _Frame:
    __slots__ = ("length", "number", "packed", "raw")

    def __init__(self, number: int, raw: bytes, reel: Reel, compress: bool) -> None:
        packed = squeeze(raw) if compress else raw
        self.number, self.raw, self.length = number, raw, len(packed)
        self.packed = packed + bytes(-len(packed) % reel.block)


class Encoded:
    """A batch as bytes. It carries its new frames, and can be made to carry all of them."""

    def __init__(self, columns: list[bytes], used: list[list[_Frame]], new: list[list[_Frame]], floor: int) -> None:
        self.floor = floor  # no later batch refers to a frame below this number
        self.parts = columns + _sections(new)
        self.sections = len(self.parts) - len(columns)
        self.bytes_held = 2 * sum(map(len, self.parts))
        self._columns, self._used = columns, used

    def whole(self) -> list[bytes]:
        return self._columns + _sections([list(dict.fromkeys(frames)) for frames in self._used])


class Deduplicator:
    def __init__(self) -> None:
        self._next = self._floor = self._generation_start = 0
        self._known: dict[int, _Frame] = {}  # by fingerprint
        self._inserts = self._bytes = 0

    def encode(self, framing: Framing, columns: Sequence[Array], *, continued: bool = False) -> Encoded:
        """`columns` are the table's, perhaps with priorities after them. `continued`: more rows of the last insert."""
        self._inserts += not continued
        self._age()
        numbers: dict[int, bytes] = {}
        used: list[list[_Frame]] = []
        new: list[list[_Frame]] = []
        for reel in framing.reels:
            used.append([])
            new.append([])
            for field in reel.fields:
                frames = self._identify(flat_bytes(columns[field]).data, reel, framing.compress, new[-1])
                numbers[field] = array.array("q", [frame.number for frame in frames]).tobytes()
                used[-1] += frames
        parts = [numbers.get(field) or column.tobytes() for field, column in enumerate(columns)]
        return Encoded(parts, used, new, self._floor)

    def _identify(self, data: memoryview, reel: Reel, compress: bool, new: list[_Frame]) -> list[_Frame]:
        size, known = reel.frame_bytes, self._known
        found: list[_Frame] = []
        for start in range(0, len(data), size):
            view = data[start : start + size]
            key = fingerprint(view)
            frame = known.get(key)
            if frame is None or len(frame.raw) != size or not frame.raw.startswith(view):  # which is a memcmp
                self._next += 1
                self._bytes += size
                frame = known[key] = _Frame(self._next, view.tobytes(), reel, compress)
                new.append(frame)
            found.append(frame)
        return found

    def _age(self) -> None:
        frames = self._next - self._generation_start
        if (self._inserts > _INSERTS and frames >= _FRAMES) or self._bytes >= _MOST_BYTES or frames >= _MOST_FRAMES:
            self._floor, self._generation_start = self._generation_start + 1, self._next
            for key in [key for key, frame in self._known.items() if frame.number < self._floor]:
                self._known.pop(key).raw = b""  # a write that is still on its way needs only the packed bytes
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
