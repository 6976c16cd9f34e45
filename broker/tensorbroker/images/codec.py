"""How the `frames` fields of a table travel: each distinct frame once, and a number in each of its places.

Fields whose frames have the same size form a reel, and share their frames. A frame is LZ4 block data, or its raw
bytes if that is no shorter, padded to whole blocks. A message is its columns, then three sections for each reel: the
frames' numbers, their lengths and their blocks.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cramjam
import lz4.block
import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.layout import place
from tensorbroker.wire.schema import INT64, Column, Schema, split
from tensorbroker.wire.value import Value

MAX_FRAME = 64 << 20
_BLOCK = 32
_BYTE = np.dtype(np.uint8)
_expand_into = cramjam.lz4.decompress_block_into  # lz4's own binding would copy each frame twice more

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class Reel(NamedTuple):
    frame_bytes: int
    block: int
    fields: tuple[int, ...]  # their indices among the schema's columns


class Frames(NamedTuple):
    """Some frames of one reel."""

    numbers: Array
    lengths: Array
    blocks: Array  # uint8, a row for each block

    def starts(self) -> Array:
        """Each frame's first block, and lastly the end."""
        starts = np.zeros(len(self.lengths) + 1, np.int64)
        np.cumsum(-(-self.lengths // self.blocks.shape[1]), out=starts[1:])
        return starts


class Framing:
    """A table without `frames` has no reels, and its columns are its schema's."""

    def __init__(self, schema: Schema, frames: Mapping[str, int], compress: bool) -> None:
        self.schema, self.compress = schema, compress
        self.columns = list(schema.columns)  # with a row of frame numbers in place of each framed field
        indices = {name: index for index, name in enumerate(schema.names)}
        by_size: dict[int, list[int]] = {}
        for name, dimensions in frames.items():
            if name not in indices:
                raise Invalid(f"frames names {quote(name)}, which is not among the fields {quote(schema.names)}")
            dtype, shape, nbytes = schema.columns[indices[name]]
            if dimensions > len(shape):
                raise Invalid(f"frames gives {quote(name)} {dimensions} dimensions, but its items have shape {shape}")
            size = math.prod(shape[-dimensions:]) * dtype.itemsize
            if size > MAX_FRAME:
                raise Invalid(f"a frame of {quote(name)} takes {size:,} bytes, and the most is {MAX_FRAME:,}")
            if nbytes:
                self.columns[indices[name]] = Column(INT64.dtype, (nbytes // size,), 8 * (nbytes // size))
                by_size.setdefault(size, []).append(indices[name])
        self.reels = [
            Reel(size, _BLOCK if compress else size, tuple(sorted(fields))) for size, fields in sorted(by_size.items())
        ]

    def split(
        self, value: Value, columns: Sequence[Column], count: int, sizes: Any
    ) -> tuple[list[Array], list[Frames]]:
        """A message as its columns and each reel's frames. `sizes` lists the bytes of the reels' sections."""
        sizes = sizes or []
        if not (sizes or self.reels):
            return split(value, columns, count), []
        if len(sizes) != 3 * len(self.reels) or not all(type(size) is int and size >= 0 for size in sizes):
            raise Invalid(f"the field 'sections' must list {3 * len(self.reels)} sizes, not {quote(sizes)}")
        parts = [(dtype, (count, *shape), count * nbytes) for dtype, shape, nbytes in columns]
        for reel, index in zip(self.reels, range(0, len(sizes), 3), strict=True):
            numbers, lengths, blocks = sizes[index : index + 3]
            if numbers != lengths or numbers % 8 or blocks % reel.block:
                raise Invalid(f"the sections {quote(sizes)} do not hold whole frames")
            parts += [(INT64.dtype, (numbers // 8,), numbers)] * 2
            parts.append((_BYTE, (blocks // reel.block, reel.block), blocks))
        offsets, size = place([part[2] for part in parts])
        if value.size != size:
            raise Invalid(f"{count:,} items take {size:,} bytes, but the message holds {value.size:,}")
        arrays = [value.array(offset, *part) for offset, part in zip(offsets, parts, strict=True)]
        return arrays[: len(columns)], [Frames(*arrays[at : at + 3]) for at in range(len(columns), len(arrays), 3)]

    def expanded(self, columns: Sequence[Array], reels: Sequence[Frames], allocate: Allocate) -> list[Array]:
        """The schema's columns, from those in which each frame is a position among its reel's frames."""
        whole = list(columns)
        for frames, reel in zip(reels, self.reels, strict=True):
            for field in reel.fields:
                dtype, shape, _ = self.schema.columns[field]
                whole[field] = allocate((len(columns[field]), *shape), dtype)
                _expand(frames, reel, columns[field].reshape(-1), whole[field])
        return whole


def framing_of(schema: Schema, frames: Mapping[str, int] | None, compress: bool) -> Framing:
    return _framing_of(schema, tuple((frames or {}).items()), compress)


@functools.lru_cache(maxsize=64)
def _framing_of(schema: Schema, frames: tuple[tuple[str, int], ...], compress: bool) -> Framing:
    return Framing(schema, dict(frames), compress)


def section_sizes(reels: Sequence[Frames]) -> list[int]:
    return [section.nbytes for frames in reels for section in frames]


def squeeze(frame: memoryview) -> bytes:
    packed: bytes = lz4.block.compress(frame, "default", False)  # with no size before it
    return packed if len(packed) < len(frame) else bytes(frame)


def unsqueeze(packed: bytes, size: int) -> bytearray:
    _expand_into(packed, frame := bytearray(size), size)
    return frame


def check_lengths(frames: Frames, reel: Reel, compress: bool) -> Array:
    """Raises unless the frames' lengths account for their blocks. Returns where each starts."""
    size, lengths = reel.frame_bytes, frames.lengths
    if len(lengths) and (lengths.max() > size or lengths.min() < (1 if compress else size)):
        raise Invalid(f"a frame of {size:,} bytes cannot have the lengths {quote(lengths.tolist())}")
    starts = frames.starts()
    if starts[-1] != len(frames.blocks):
        raise Invalid(f"the frames' lengths come to {starts[-1]:,} blocks, but the message has {len(frames.blocks):,}")
    return starts


def check(frames: Frames, reel: Reel, compress: bool) -> None:
    """Raises unless every frame expands to exactly the reel's size, so that no learner ever meets one that won't."""
    size, lengths, starts = reel.frame_bytes, frames.lengths, check_lengths(frames, reel, compress)
    data, scratch = frames.blocks.reshape(-1).data, bytearray(size if compress else 0)
    for start, length in zip((starts * reel.block).tolist(), lengths.tolist(), strict=False):
        try:
            whole = length == size or _expand_into(data[start : start + length], scratch, size) == size
        except cramjam.DecompressionError:
            whole = False
        if not whole:
            raise Invalid(f"a compressed frame is corrupt, or does not expand to its {size:,} bytes")


def _expand(frames: Frames, reel: Reel, places: Array, out: Array) -> None:
    """Fills `out` with the frames at these positions of `frames`, one after another."""
    size, data, target = reel.frame_bytes, frames.blocks.reshape(-1).data, out.reshape(-1).view(np.uint8).data
    starts = frames.starts()[places] * reel.block
    ends = starts + frames.lengths[places]
    at = 0
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        if end - start == size:
            target[at : at + size] = data[start:end]
        else:
            _expand_into(data[start:end], target[at : at + size], size)
        at += size
