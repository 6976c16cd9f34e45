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
    __slots__ = ("length", "number", "packed", "raw", "successor")

    def __init__(self, number: int, raw: bytes, reel: Reel, compress: bool) -> None:
        packed = squeeze(raw) if compress else raw
        self.number, self.raw, self.length = number, raw, len(packed)
        self.packed = packed + bytes(-len(packed) % reel.block)
        self.successor: _Frame | None = None  # the frame that first followed it: in a stack, it will again


class Encoded:
    """A batch as bytes. It carries its new frames, and can be made to carry all of them."""

    def __init__(self, columns: list[bytes], used: list[list[_Frame]], new: list[list[_Frame]], floor: int) -> None:
        self.floor = floor  # no later batch refers to a frame below this number
        self.parts = columns + _sections(new)
        self.sections = len(self.parts) - len(columns)
        self.bytes_held = sum(map(len, self.parts)) + sum(len(frames) * len(frames[0].raw) for frames in new if frames)
        self._columns, self._used = columns, used

    def whole(self) -> list[bytes]:
        return self._columns + _sections([list(dict.fromkeys(frames)) for frames in self._used])


class Deduplicator:
    def __init__(self) -> None:
        self._next = self._floor = self._generation_start = 0
        self._current: dict[int, _Frame] = {}
        self._previous: dict[int, _Frame] = {}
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
        size, current, previous = reel.frame_bytes, self._current, self._previous
        found: list[_Frame] = []
        last = None
        for start in range(0, len(data), size):
            view = data[start : start + size]
            frame = last and last.successor
            if frame is None or frame.number < self._floor or not frame.raw.startswith(view):
                key = fingerprint(view)
                frame = current.get(key) or previous.get(key)
                if frame is None or len(frame.raw) != size or not frame.raw.startswith(view):
                    self._next += 1
                    self._bytes += size
                    frame = current[key] = _Frame(self._next, view.tobytes(), reel, compress)
                    new.append(frame)
                if last is not None and last.successor is None:
                    last.successor = frame
            found.append(last := frame)
        return found

    def _age(self) -> None:
        frames = self._next - self._generation_start
        if (self._inserts > _INSERTS and frames >= _FRAMES) or self._bytes >= _MOST_BYTES or frames >= _MOST_FRAMES:
            for frame in self._previous.values():
                frame.successor = None  # or one old frame would keep all that followed it alive
            self._previous, self._current = self._current, {}
            self._floor, self._generation_start = self._generation_start + 1, self._next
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
