"""The values of one request or reply, as a manifest in its header and frames in one or more messages.

The manifest lists `[layout, size, segment]` for each value. Values without a segment follow in the frames, end to
end and aligned, so that many small ones share a frame.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import CHUNK, SMALL, Limits, aligned
from tensorbroker.wire.layout import parse, place
from tensorbroker.wire.value import Frame, Value, cut, packed


def split(values: Sequence[Value], shared: Callable[[Value], bool]) -> tuple[list[Any], list[list[Frame]]]:
    """The manifest, and the frames of each message. `shared` says whether the peer can map a value's segment."""
    manifest: list[Any] = []
    frames: list[Frame] = []
    for value in values:
        if value.segment and shared(value):
            manifest.append((value.layout, value.size, value.segment))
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

    __slots__ = ("_frames", "_received", "expected", "size", "values")

    def __init__(self, manifest: Any, limits: Limits, attach: Callable[[str, int], Frame]) -> None:
        self.values: list[Value] = []
        self.size = self.expected = self._received = 0
        self._frames: list[Frame] = []
        for entry in manifest:
            match entry:
                case [bytes(layout), int(size), None | str() as segment] if size >= 0:
                    self.size += size
                case _:
                    raise Invalid(f"values must be [layout, size, segment], not {quote(entry)}")
            if layout:  # A value without one holds a table's rows, and the table bounds it.
                limits.check("value_bytes", size, "bytes in one value")
            if layout and (needed := parse(layout, limits).size) != size:
                raise Invalid(f"a value's shapes and dtypes come to {needed:,} bytes, but its size is {size:,}")
            self.values.append(Value(layout, size, () if segment is None else [attach(segment, size)], segment))
            if size and segment is None:
                self.expected = aligned(self.expected) + size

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

    def discard(self) -> None:
        """Drops what has arrived, to be sent again from the start."""
        self._frames, self._received = [], 0
        for value in self.values:
            if value.segment is None:
                value.frames = ()

    def finish(self, keep: Callable[[Any], Frame]) -> list[Value]:
        """Deals the frames out to their values. `keep` copies a piece that must not pin the buffer around it."""
        carried = [value for value in self.values if value.size and value.segment is None]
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
