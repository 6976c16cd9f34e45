"""A layout describes a value: its tree, with small scalars in place, and where each other leaf's bytes lie.

It travels as msgpack, `[tree, [[kind, dtype, shape], ...]]`, with the tree in the tagged form that `tree.py` describes.
The entry of a leaf that was cast from a wider dtype ends with "cast".
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import SMALL, Limits, aligned
from tensorbroker.wire import header
from tensorbroker.wire.dtypes import STORAGE, describe
from tensorbroker.wire.leaves import KINDS
from tensorbroker.wire.tree import check_tagged, from_tagged

MAX_DIMENSIONS = 32

# NumPy refuses an empty array whose other sides overflow, and no limit on bytes bounds a batch of empty leaves.
_WIDEST_EMPTY = 1 << 32


class Leaf(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    cast: bool = False  # The leaf was cast from a wider dtype.

    @property
    def entry(self) -> tuple[Any, ...]:
        return (self.kind, self.dtype, self.shape, "cast") if self.cast else (self.kind, self.dtype, self.shape)

    def __str__(self) -> str:
        return f"{describe(self.dtype)} {self.shape}"


@dataclass(frozen=True, slots=True)
class Layout:
    tree: Any
    leaves: tuple[Leaf, ...]
    order: tuple[int, ...]  # These are the leaves' indices as they lie in memory, the small ones first.
    offsets: tuple[int, ...]
    size: int

    def build(self, leaves: Sequence[Any]) -> Any:
        """The tree, with `leaves` in their places."""
        return from_tagged(self.tree, leaves)


def place(sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offsets of buffers laid end to end, each aligned, and where the last one ends."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(aligned(end) if size else end)
        end = offsets[-1] + size
    return offsets, end


def parse(data: bytes, limits: Limits) -> Layout:
    """Validates a layout, allocating nothing of the sizes that it declares."""
    return _parse_cached(data, limits) if len(data) < SMALL else _parse(data, limits)


def _parse(data: bytes, limits: Limits) -> Layout:
    match header.loads(data, "the layout"):
        case [tree, list(entries)]:
            limits.check("leaves", len(entries), "leaves in one value")
        case other:
            raise Invalid(f"a layout must be [tree, leaves], not {quote(other)}")
    leaves = tuple(map(_leaf, entries))
    check_tagged(tree, len(leaves), limits)
    order = tuple(sorted(range(len(leaves)), key=lambda index: leaves[index].nbytes >= SMALL))
    placed, size = place(leaves[index].nbytes for index in order)
    limits.check("value_bytes", size, "bytes in one value")
    offsets = tuple(offset for _, offset in sorted(zip(order, placed, strict=True)))
    return Layout(tree, leaves, order, offsets, size)


_parse_cached = functools.lru_cache(maxsize=128)(_parse)


def _leaf(entry: Any) -> Leaf:
    match entry:
        case [str(kind), str(dtype), list(shape), *marks] if kind in KINDS and marks in ([], ["cast"]):
            if dtype not in STORAGE:
                raise Invalid(f"a leaf has the unknown dtype {quote(dtype)}")
        case _:
            raise Invalid(f"a leaf must be [kind, dtype, shape], not {quote(entry)}")
    if len(shape) <= MAX_DIMENSIONS and all(type(side) is int and side >= 0 for side in shape):
        extent, empty = math.prod(filter(None, shape)) * STORAGE[dtype].itemsize, 0 in shape
        if extent < (_WIDEST_EMPTY if empty else 1 << 63) and not (shape and kind in ("scalar", "complex")):
            return Leaf(kind, dtype, tuple(shape), 0 if empty else extent, bool(marks))
    raise Invalid(f"a {kind} leaf has the impossible shape {quote(shape)}")
