"""The changes that turn one value into another, bit for bit. docs/protocol.md gives the format.

Each leaf of the new value is cut into blocks. A block is the same as in the base, or is patched (`sparse.py`), or
travels whole, and it has a checksum of its result. A leaf's base is the one at its path, if that has its dtype and
shape. So a delta can be cut down to some keys, and then fits a base that has only those.
"""

import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tensorbroker._errors import Invalid
from tensorbroker._limits import ALIGN, Limits, aligned
from tensorbroker.wire import header, selection, sparse
from tensorbroker.wire.dtypes import STORAGE, Array
from tensorbroker.wire.layout import Layout, Leaf, parse, place
from tensorbroker.wire.tagged import leaf_paths
from tensorbroker.wire.value import Frame, Value

FORMAT = 1
BLOCK = 2 << 20
WORTH = 0.75  # Deltas travel only if they are at most this share of the whole.

_PREAMBLE = struct.Struct("<II")  # These are the format, and the bytes of the new value's layout.
_ROW = np.dtype([("changed", "<u4"), ("size", "<u4"), ("checksum", "<u8")])
_UNSIGNED = {size: np.dtype(f"<u{min(size, 8)}") for size in (1, 2, 4, 8, 16, 32)}
_PROBE, _FEWEST_PROBES, _MOST_PROBES = 4096, 8, 64
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and fall in step with no row of equal layers.


class _Block(NamedTuple):
    offset: int
    base_offset: int | None
    dtype: np.dtype[Any]
    size: int

    def of(self, value: Value, offset: int) -> Array:
        return value.array(offset, self.dtype, (self.size // self.dtype.itemsize,), self.size)


class Delta:
    """A delta's `value`, with its index read and checked. That allocates nothing of the sizes that it declares."""

    def __init__(self, value: Value, limits: Limits) -> None:
        if value.size < _PREAMBLE.size:
            raise Invalid("a delta is cut short")
        version, length = _PREAMBLE.unpack(value.view(0, _PREAMBLE.size))
        if version != FORMAT:
            raise Invalid(f"a delta is of format {version}, and this release reads format {FORMAT}")
        limits.check("header_bytes", length, "bytes in the layout of a delta")
        self.value, self._limits = value, limits
        data = bytes(self._bytes(_PREAMBLE.size, length))
        layout = parse(data, limits)
        self.layout, self.whole_size = data, layout.size
        self._counts = -(np.array([-leaf.nbytes for leaf in layout.leaves], np.int64) // BLOCK)  # Each leaf's blocks.
        index = self._bytes(_PREAMBLE.size + length, int(self._counts.sum()) * _ROW.itemsize)
        self.rows = np.frombuffer(bytes(index), _ROW)
        first, sizes = _PREAMBLE.size + length + len(index), self.rows["size"].astype(np.int64)
        self._starts = aligned(first) + np.cumsum([0, *(sizes + -sizes % ALIGN).tolist()])
        if int((self._starts[:-1] + sizes)[sizes > 0].max(initial=first)) != value.size:
            raise Invalid(f"a delta has {value.size:,} bytes, which is not what its index declares")

    def payload(self, row: int) -> memoryview:
        return self.value.view(int(self._starts[row]), int(self.rows[row]["size"]))

    def select(self, keys: Collection[str]) -> Value:
        """The delta for what `selection.select` makes of the new value. It shares this one's memory."""
        part = selection.plan(self.layout, keys, self._limits)
        if part.layout is None:
            return self.value
        firsts, counts = (np.cumsum(self._counts) - self._counts)[part.kept], self._counts[part.kept]
        kept = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        carried = kept[self.rows["size"][kept] > 0]
        runs = np.split(carried, np.flatnonzero(self._starts[carried[1:]] != self._starts[carried[:-1] + 1]) + 1)
        spans = [(self._starts[run[0]], self._starts[run[-1]] + self.rows["size"][run[-1]]) for run in runs if len(run)]
        pieces = [piece for start, stop in spans for piece in self.value.pieces(int(start), int(stop))]
        return _assemble(part.layout, self.rows[kept], pieces)

    def _bytes(self, offset: int, size: int) -> memoryview:
        if offset + size > self.value.size:
            raise Invalid("a delta is cut short")
        return self.value.view(offset, size)


def encode(base: Value, value: Value, limits: Limits) -> Value | None:
    """The delta from `base` to `value`, or None if it is not worth it. Whole blocks share the memory of `value`."""
    blocks = list(_blocks(parse(base.layout, limits), parse(value.layout, limits)))
    if not blocks or _looks_dense(base, value, blocks):
        return None
    rows, payloads = np.zeros(len(blocks), _ROW), list[Frame]()
    for row, block in enumerate(blocks):
        new = block.of(value, block.offset)
        changed = 0
        payload: Frame = new.view(np.uint8)
        if block.base_offset is not None:
            old = block.of(base, block.base_offset)
            differs = old != new
            if not (count := int(np.count_nonzero(differs))):
                payload = b""
            elif sparse.is_sparse(count, len(new)) and block.size > ALIGN:
                patch = sparse.encode(old, new, np.flatnonzero(differs))
                changed, payload = (count, patch) if len(patch) < block.size else (0, payload)
        rows[row] = changed, len(payload), xxhash.xxh3_64_intdigest(new.data)
        payloads += [payload] if len(payload) else []
    delta = _assemble(value.layout, rows, payloads)
    return delta if delta.size <= WORTH * value.size and len(value.layout) <= limits.header_bytes else None


def apply(
    base: Value, deltas: Sequence[Delta], limits: Limits, *, in_place: bool = False, into: Value | None = None
) -> Value:
    """The value that a chain of deltas makes of `base`. Raises `Invalid` unless it has the last one's checksums.

    With `in_place` the base is spent, whatever the outcome, and its memory is used again if no leaf has moved.
    Otherwise the result goes `into` a value of one frame, if it has that size.
    """
    is_spent = in_place and not (base.segment or any(memoryview(frame).readonly for frame in base.frames))
    for delta in deltas:
        before, after = parse(base.layout, limits), parse(delta.layout, limits)
        blocks = list(_blocks(before, after))
        if is_spent and before.leaves == after.leaves and all(b.base_offset in (None, b.offset) for b in blocks):
            result = base
        else:
            fits = into is not None and into.size == after.size and delta is deltas[0]
            result = into if into and fits else Value(b"", after.size, [np.empty(after.size, np.uint8)])
            _clear_gaps(result.frames[0], after)
        for row, block in enumerate(blocks):
            _fill(result, base, block, delta, row, verify=delta is deltas[-1])
        base, is_spent = Value(delta.layout, after.size, result.frames, result.segment), True
    return base


def _fill(result: Value, base: Value, block: _Block, delta: Delta, row: int, *, verify: bool) -> None:
    changed, size, checksum = delta.rows[row].item()
    is_whole = size and not changed
    if (size != block.size) if is_whole else (block.base_offset is None or size >= block.size):
        raise Invalid("a delta does not fit the version that it is meant to change")
    if not (size or changed or verify) and result is base:
        return
    out = block.of(result, block.offset)
    if is_whole:
        out.view(np.uint8)[:] = np.frombuffer(delta.payload(row), np.uint8)
    elif result is not base:
        base.copy_to(block.base_offset or 0, out.view(np.uint8))
    if changed:
        sparse.apply(delta.payload(row), changed, out)
    if verify and xxhash.xxh3_64_intdigest(out.data) != checksum:
        raise Invalid("the result of a delta fails its checksum")
    if out.base is None and (size or result is not base):  # The block lies in two frames, so `out` is a copy.
        result.copy_from(block.offset, out.view(np.uint8))


def _clear_gaps(memory: Array, layout: Layout) -> None:
    """The memory may be a recycled segment, whose old bytes are another client's."""
    for leaf, offset in zip(layout.leaves, layout.offsets, strict=True):
        if leaf.nbytes % ALIGN:
            memory[offset + leaf.nbytes : aligned(offset + leaf.nbytes)] = 0


def _assemble(layout: bytes, rows: Array, payloads: list[Frame]) -> Value:
    frames = [_PREAMBLE.pack(FORMAT, len(layout)) + layout + rows.tobytes(), *payloads]
    size = place(map(len, frames))[1]
    return Value(header.dumps((("leaf", 0), [("bytes", "|u1", (size,))])), size, frames)


def _blocks(base: Layout, layout: Layout) -> Iterator[_Block]:
    for leaf, offset, base_offset in zip(layout.leaves, layout.offsets, _base_offsets(base, layout), strict=True):
        dtype = _UNSIGNED[STORAGE[leaf.dtype].itemsize]
        for start in range(0, leaf.nbytes, BLOCK):
            within_base = None if base_offset is None else base_offset + start
            yield _Block(offset + start, within_base, dtype, min(BLOCK, leaf.nbytes - start))


def _base_offsets(base: Layout, layout: Layout) -> Sequence[int | None]:
    """Where each leaf's counterpart lies in the base. A tied leaf goes by its first path."""
    if base.data == layout.data:
        return base.offsets
    by_path, found = dict(leaf_paths(base.tree)), dict[int, int | None]()
    for path, index in leaf_paths(layout.tree):
        found.setdefault(index, by_path.get(path))
    others = (found.get(index) for index in range(len(layout.leaves)))
    return [
        base.offsets[other] if other is not None and _is_like(base.leaves[other], leaf) else None
        for leaf, other in zip(layout.leaves, others, strict=True)
    ]


def _is_like(one: Leaf, other: Leaf) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape)


def _looks_dense(base: Value, value: Value, blocks: list[_Block]) -> bool:
    """Whether nearly all of some scattered samples would travel whole. That spares a pass over both values."""
    count = min(max(value.size >> 18, _FEWEST_PROBES), _MOST_PROBES)
    ends, sparse_ones = np.cumsum([block.size for block in blocks]), 0
    for at in (np.arange(1, count + 1) * _GOLDEN % 1 * ends[-1]).astype(int).tolist():
        block = blocks[row := int(np.searchsorted(ends, at, side="right"))]
        start = (at - int(ends[row]) + block.size) & -_PROBE
        probe = block._replace(size=min(block.size - start, _PROBE))
        if probe.base_offset is not None:
            differs = probe.of(base, probe.base_offset + start) != probe.of(value, probe.offset + start)
            sparse_ones += sparse.is_sparse(int(np.count_nonzero(differs)), len(differs))
        if sparse_ones > count // 8:
            return False
    return True
