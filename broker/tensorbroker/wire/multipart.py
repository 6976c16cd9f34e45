"""The values of one request or reply, as a manifest in its header and frames in one or more messages.

The manifest lists `[layout, size, segment]` for each value. Values without a segment follow in the frames, end to
end and aligned, so that many small ones share a frame. A tiny one may have its bytes inline, in the segment's place.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import CHUNK, SMALL, Limits, aligned
from tensorbroker.wire.layout import parse, place
from tensorbroker.wire.value import Frame, Value, cut, packed

ROOMY_HEADER = 1 << 20  # Values go inline only to a peer that takes headers of this size.

_NO_ENTRY: Any = None, None, None
_INLINE = 1024  # A value of up to so many bytes costs less in the header than in a frame.


def split(
    values: Sequence[Value], shared: Callable[[Value], bool], inline: bool = False
) -> tuple[list[Any], list[list[Frame]]]:
    """The manifest, and the frames of each message. `shared` says whether the peer can map a value's segment."""
    manifest: list[Any] = []
    frames: list[Frame] = []
    room = SMALL if inline else 0
    for value in values:
        if value.segment and shared(value):
            manifest.append((value.layout, value.size, value.segment))
        elif 0 < value.size <= _INLINE <= room and len(value.frames) == 1:
            data = value.frames[0]
            manifest.append((value.layout, value.size, data if type(data) is bytes else memoryview(data)))
            room -= value.size
        else:
            manifest.append((value.layout, value.size, None))
            for frame in value.frames:
                frames += cut(frame)
    return manifest, _messages(packed(frames)) if len(frames) > 1 else [frames]


def _messages(frames: Iterable[Frame]) -> list[list[Frame]]:
    messages: list[list[Frame]] = [[]]
    size = 0
    for frame in frames:
        if size + len(frame) > CHUNK:
            messages.append([])
            size = 0
        messages[-1].append(frame)
        size += aligned(len(frame))
    return messages


class Reassembler:
    """Values on their way in, owned by the socket's thread. `attach` gives a segment's bytes by name and size."""

    __slots__ = ("_carried", "_frames", "_inline", "_received", "expected", "size", "values")

    def __init__(self, manifest: Any, limits: Limits, attach: Callable[[str, int], Frame]) -> None:
        self.values: list[Value] = []
        self.size = self.expected = self._received = 0
        self._frames: list[Frame] = []
        self._carried: list[Value] = []
        self._inline: list[Value] = []
        checked, needed = b"", 0  # Neighbours often have the same layout.
        for entry in manifest:
            layout, size, where = entry if type(entry) in (list, tuple) and len(entry) == 3 else _NO_ENTRY
            is_inline = type(where) is bytes and size == len(where) <= _INLINE
            is_placed = is_inline or where is None or type(where) is str
            if type(layout) is not bytes or type(size) is not int or size < 0 or not is_placed:
                raise Invalid(f"values must be [layout, size, segment], not {quote(entry)}")
            if layout and (layout != checked or size != needed):  # A table bounds its rows, which have no layout.
                if size > limits.value_bytes:
                    limits.check("value_bytes", size, "bytes in one value")
                checked, needed = layout, parse(layout, limits).size
                if needed != size:
                    raise Invalid(f"a value's shapes and dtypes come to {needed:,} bytes, but its size is {size:,}")
            self.size += size
            if is_inline:
                self._inline.append(value := Value(layout, size, [where]))
            elif where is not None:
                value = Value(layout, size, [attach(where, size)], where)
            else:
                value = Value(layout, size, ())
                if size:
                    self._carried.append(value)
                    self.expected = aligned(self.expected) + size
            self.values.append(value)

    @property
    def complete(self) -> bool:
        return self._received == self.expected

    def add(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            if not len(frame):
                raise Invalid("a message holds an empty frame")
            self._received = aligned(self._received) + len(frame)
        if self._received > self.expected:
            raise Invalid(f"the frames hold {self._received:,} bytes, but the values declare {self.expected:,}")
        self._frames += frames

    def forget_frames(self) -> None:
        """Goes on counting, for a reader who takes the frames as they come."""
        self._frames = []

    def discard(self) -> None:
        """Drops what has arrived, to be sent again from the start."""
        self._frames, self._received = [], 0
        for value in self._carried:
            value.frames = ()

    def finish(self, keep: Callable[[Any], Frame]) -> list[Value]:
        """Deals the frames out to their values. `keep` copies a piece that must not pin the buffer around it."""
        if keep is not bytes:
            for value in self._inline:
                value.frames = [keep(value.frames[0])]
        if not (carried := self._carried):
            return self.values
        if len(carried) == 1:
            carried[0].frames = [frame if len(frame) >= SMALL else keep(frame) for frame in self._frames]
            return self.values
        index, starts = 0, place(map(len, self._frames))[0]
        for value, start in zip(carried, place(value.size for value in carried)[0], strict=True):
            end, pieces = start + value.size, []
            while start < end:
                frame = self._frames[index]
                piece = np.frombuffer(frame, np.uint8)[start - starts[index] : end - starts[index]]
                pieces.append(frame if len(piece) == len(frame) >= SMALL else keep(piece.data))
                start += aligned(len(piece))
                if start >= starts[index] + len(frame):
                    index += 1
            value.frames = pieces
        return self.values
