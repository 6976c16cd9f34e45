"""A layout describes a value: its tree, with small scalars in place, and where each other leaf's bytes lie.

It travels as msgpack, `[tree, [[kind, dtype, shape], ...]]`, with the tree in the tagged form of `tagged.py`.
The entry of a leaf that was cast from a wider dtype ends with "cast". In a table's schema, that of a field whose size
varies ends with "ragged". If the tree has named tuples, their names (`records.py`) are a last leaf of bytes, to which
the tree does not refer. It too ends with "cast", which is the one mark that the first release lets through.

The broker's loop parses the layout of every value that arrives. A large model has many leaves but few distinct
entries, so each of those is checked once, and the result is cached.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import ALIGN, SMALL, Limits
from tensorbroker.wire import header
from tensorbroker.wire.cache import SizedCache
from tensorbroker.wire.dtypes import EXOTIC, STORAGE, describe
from tensorbroker.wire.leaves import KINDS
from tensorbroker.wire.records import classes_in
from tensorbroker.wire.tagged import check_tagged, from_named, from_tagged

MAX_DIMENSIONS = 32
CACHE_BYTES = 32 << 20  # A process keeps at most this much memory in parsed large layouts.

# NumPy refuses an empty array whose other sides overflow, and no limit on bytes bounds a batch of empty leaves.
_WIDEST_EMPTY = 1 << 32
_INTEGERS = frozenset({int})


class Leaf(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    cast: bool = False  # The leaf was cast from a wider dtype.
    ragged: bool = False  # Its first dimension varies from item to item, and is given as 0.

    @property
    def entry(self) -> tuple[Any, ...]:
        return self.kind, self.dtype, self.shape, *(["cast"] if self.cast else ["ragged"] if self.ragged else [])

    def __str__(self) -> str:
        if not self.ragged:
            return f"{describe(self.dtype)} {self.shape}"
        if self.kind in ("str", "bytes"):
            return self.kind
        return f"{describe(self.dtype)} {str(self.shape).replace('0', 'n', 1)}"


@dataclass(frozen=True, slots=True)
class Layout:
    data: bytes
    leaves: tuple[Leaf, ...]
    order: tuple[int, ...]  # These are the leaves' indices as they lie in memory, the small ones first.
    offsets: tuple[int, ...]
    size: int
    memory: int  # This bounds the bytes that a large layout takes in the cache.
    _tree: Any
    plain_array: tuple[tuple[int, ...], Any] | None  # If the tree is just a NumPy array, these are its shape and dtype.
    has_names: bool  # The last leaf holds the names of the tree's named tuples.

    @property
    def tree(self) -> Any:
        """The tagged form. A large layout unpacks it for each use, since it takes many times the memory of `data`."""
        return self._tree if len(self.data) < SMALL else self.own_tree()

    def own_tree(self) -> Any:
        """A copy of the tagged form, which the caller may change."""
        return _unpack_tree(self.data)

    def build(self, leaves: Sequence[Any], names: bytes | None = None) -> Any:
        """The tree, with `leaves` in their places. Its tuples take these `names`, or its own if those were revived."""
        if self.has_names and type(leaves[-1]) is bytes:
            names = leaves[-1]
        return from_named(self.tree, leaves, classes_in(names)) if names else from_tagged(self.tree, leaves)


def place(sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offsets of buffers laid end to end, each aligned, and where the last one ends."""
    offsets, end = [], 0
    for size in sizes:
        if size:
            end += -end % ALIGN
        offsets.append(end)
        end += size
    return offsets, end


def arrange(leaves: Sequence[Leaf]) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The `order`, the `offsets` and the `size` of a layout with these leaves."""
    sizes = [leaf.nbytes for leaf in leaves]
    order = [index for index, size in enumerate(sizes) if size < SMALL]
    order += [index for index, size in enumerate(sizes) if size >= SMALL]
    placed, total = place(map(sizes.__getitem__, order))
    offsets = [0] * len(sizes)
    for index, offset in zip(order, placed, strict=True):
        offsets[index] = offset
    return tuple(order), tuple(offsets), total


def parse(data: bytes, limits: Limits) -> Layout:
    """Validates a layout, allocating nothing of the sizes that it declares."""
    return _parse_cached(data, limits) if len(data) < SMALL else _large_layouts.get(_parse, data, limits)


def _parse(data: bytes, limits: Limits) -> Layout:
    small = len(data) < SMALL
    tree, leaves, distinct = _read(data, limits) if small else _read_distinct(data, limits)
    check_tagged(tree, len(leaves), limits)
    order, offsets, size = arrange(leaves)
    limits.check("value_bytes", size, "bytes in one value")
    # A leaf has a place in three tuples, and two integers. A distinct one also has objects of its own.
    memory = 0 if small else len(data) + 96 * len(leaves) + sum([320 + 48 * len(leaf.shape) for leaf in distinct])
    is_plain = tree == ["leaf", 0] and len(leaves) == 1 and leaves[0].kind == "numpy" and leaves[0].dtype not in EXOTIC
    plain_array = (leaves[0].shape, STORAGE[leaves[0].dtype]) if is_plain else None
    has_names = bool(leaves) and leaves[-1].cast and leaves[-1].kind == "bytes"
    return Layout(data, leaves, order, offsets, size, memory, tree if small else None, plain_array, has_names)


_parse_cached = functools.lru_cache(maxsize=128)(_parse)
_large_layouts = SizedCache[Layout](CACHE_BYTES, lambda layout: layout.memory)


def _read(data: bytes, limits: Limits) -> tuple[Any, tuple[Leaf, ...], Iterable[Leaf]]:
    """The tagged tree, its leaves, and the distinct objects among those."""
    match header.loads(data, "the layout"):
        case [tree, list(entries)]:
            limits.check("leaves", len(entries), "leaves in one value")
            leaves = tuple(map(_leaf, entries))
            return tree, leaves, leaves
        case other:
            raise Invalid(f"a layout must be [tree, leaves], not {quote(other)}")


def _read_distinct(data: bytes, limits: Limits) -> tuple[Any, tuple[Leaf, ...], Iterable[Leaf]]:
    """`_read`, but entries of the same bytes are unpacked and checked once. Unpacked, 1.0 would pass for 1."""
    scout = _unpacker(data)
    try:
        parts = scout.read_array_header()
        scout.skip()
        count = scout.read_array_header()
        limits.check("leaves", count, "leaves in one value")
        bounds = [scout.tell(), *[scout.skip() or scout.tell() for _ in range(count)]]
        if parts != 2 or bounds[-1] != len(data):
            raise ValueError
        entries = [data[start:stop] for start, stop in itertools.pairwise(bounds)]
        distinct = dict.fromkeys(entries)
        leaves = dict(zip(distinct, map(_leaf, _unpacker(b"".join(distinct))), strict=True))
        return _unpack_tree(data), tuple(map(leaves.__getitem__, entries)), leaves.values()
    except Invalid:
        raise
    except (ValueError, TypeError, msgpack.UnpackException):
        return _read(data, limits)  # This says what is wrong with the msgpack.


def _unpack_tree(data: bytes) -> Any:
    """Unpacking allocates an array at its declared length, so the tree must already have been skipped over once."""
    unpacker = _unpacker(data)
    unpacker.read_array_header()
    return unpacker.unpack()


def _unpacker(data: bytes) -> Any:
    unpacker = msgpack.Unpacker(max_buffer_size=len(data), strict_map_key=False, max_ext_len=0)
    unpacker.feed(data)
    return unpacker


def _leaf(entry: Any) -> Leaf:
    whole = type(entry) is list and (len(entry) == 3 or entry[3:] in (["cast"], ["ragged"]))
    kind, dtype, shape = entry[:3] if whole else (None, None, None)
    if not (type(kind) is str and kind in KINDS and type(dtype) is str and type(shape) is list):
        raise Invalid(f"a leaf must be [kind, dtype, shape], not {quote(entry)}")
    if dtype not in STORAGE:
        raise Invalid(f"a leaf has the unknown dtype {quote(dtype)}")
    if len(shape) <= MAX_DIMENSIONS and _INTEGERS.issuperset(map(type, shape)) and not (shape and min(shape) < 0):
        empty = 0 in shape
        extent = math.prod(filter(None, shape) if empty else shape) * STORAGE[dtype].itemsize
        if extent < (_WIDEST_EMPTY if empty else 1 << 63) and not (shape and kind in ("scalar", "complex")):
            return Leaf(kind, dtype, tuple(shape), 0 if empty else extent, "cast" in entry[3:], "ragged" in entry[3:])
    raise Invalid(f"a {kind} leaf has the impossible shape {quote(shape)}")
