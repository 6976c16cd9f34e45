"""A table's schema: the layout of one item, with every leaf an array.

A batch travels as columns, in the order of their paths, so that the order of a dict's keys does not matter.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._errors import Invalid, a_type
from tensorbroker._limits import Limits
from tensorbroker.wire import header, leaves, mismatch
from tensorbroker.wire.codec import Flat, Revive, as_numpy, as_sent, dissect_at
from tensorbroker.wire.dtypes import EXOTIC, NAMES, STORAGE, Array, describe
from tensorbroker.wire.layout import MAX_DIMENSIONS, Leaf, parse, place
from tensorbroker.wire.tree import Path, dotted, flatten, map_leaves, name_of
from tensorbroker.wire.value import ArraySpec, Value


class Column(NamedTuple):
    """What one item holds of a field."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    nbytes: int


INT64 = Column(np.dtype("<i8"), (), 8)
FLOAT32 = Column(np.dtype("<f4"), (), 4)
FLOAT64 = Column(np.dtype("<f8"), (), 8)

SAMPLE_INFO = INT64, FLOAT32, FLOAT32
"""The ids, weights and probabilities that lead a sample."""

_ARRAYS, _FORM = {np.ndarray}, operator.attrgetter("dtype", "shape")


def measure(columns: Sequence[Column], count: int) -> int:
    return arranged(tuple(columns), count)[1]


def split(value: Value, columns: Sequence[Column], count: int) -> list[Array]:
    """A value as `count` rows of each column."""
    parts, size = arranged(tuple(columns), count)
    if value.size != size:
        raise Invalid(f"{count:,} items take {size:,} bytes, but the message holds {value.size:,}")
    return value.arrays(parts)


@functools.lru_cache(maxsize=256)
def arranged(columns: tuple[Column, ...], count: int) -> tuple[list[ArraySpec], int]:
    """Where `count` rows of each column lie in a value, and its size."""
    offsets, size = place([count * column.nbytes for column in columns])
    rows = zip(offsets, columns, strict=True)
    return [(offset, dtype, (count, *shape), count * nbytes) for offset, (dtype, shape, nbytes) in rows], size


class Schema:
    """A table's fields. Any thread may use it: only the cache `_last_forms` changes, in one assignment."""

    def __init__(self, data: bytes, limits: Limits) -> None:
        self.data = data
        self._layout = layout = parse(data, limits)
        item = layout.build([_LeafIndex(index) for index in range(len(layout.leaves))])
        found = flatten(item)
        indices = [index for index in found.values() if isinstance(index, _LeafIndex)]
        if not found or len(indices) != len(found) or sorted(indices) != list(range(len(layout.leaves))):
            raise Invalid("an item must hold at least one field, and every field must be an array or a tensor")
        self.fields: dict[Path, Leaf] = {path: layout.leaves[found[path]] for path in sorted(found, key=_rank)}
        for path, leaf in self.fields.items():
            if leaf.kind not in ("numpy", "torch") or len(leaf.shape) >= MAX_DIMENSIONS - 1:
                raise Invalid(f"{name_of(path)} is a {leaf.kind} of {leaf}, which a table cannot hold")
        self.columns = [Column(STORAGE[leaf.dtype], leaf.shape, leaf.nbytes) for leaf in self.fields.values()]
        self.names = [dotted(path) for path in self.fields]
        self.item_bytes = sum(column.nbytes for column in self.columns)
        self.holds_tensors = any(leaf.kind == "torch" for leaf in layout.leaves)
        self._indices = [found[path] for path in self.fields]
        # The rest lets `take` and `build` handle a flat dict of NumPy arrays without walking it.
        flat = all(len(path) == 1 for path in found)
        self._keys = {path[0]: column for column, path in enumerate(self.fields)} if flat else {}
        plain = all(leaf.kind == "numpy" and leaf.dtype not in EXOTIC for leaf in layout.leaves)
        plain = plain and type(item) is dict and item.keys() == self._keys.keys()
        self._plain_keys = [(key, self._keys[key]) for key in item] if plain else []
        self._last_forms: list[Any] = []

    def require(self, other: "Schema") -> None:
        """Raises unless items of `other` fit a table of this schema."""
        if other.fields.keys() != self.fields.keys():
            raise self._misfit(other._skeleton(), "in the item")
        for path, leaf in self.fields.items():
            _require_leaf(path, leaf, other.fields[path].dtype, other.fields[path].shape)

    def take(self, batch: Any) -> tuple[int, list[Array]]:
        """A batch's length and views of its columns. Raises, naming the field, unless it fits."""
        if self._keys and type(batch) is dict and batch.keys() == self._keys.keys():
            found = list(map(batch.__getitem__, self._keys))
            if set(map(type, found)) == _ARRAYS and list(map(_FORM, found)) == self._last_forms:
                return len(found[0]), found
        else:
            by_path = flatten(batch)
            if by_path.keys() != self.fields.keys():
                raise self._misfit(batch, "in the batch")
            found = [by_path[path] for path in self.fields]
        count = -1
        arrays: list[Array] = []
        for (path, field), array in zip(self.fields.items(), found, strict=True):
            dtype = NAMES.get(array.dtype) if type(array) is np.ndarray and array.ndim else None
            if dtype is None:
                _, dtype, array = _dissect_column(array, path)
            shape = array.shape
            if dtype != field.dtype or shape[1:] != field.shape:
                _require_leaf(path, field, dtype, shape[1:])
            if shape[0] != count and arrays:
                first = name_of(next(iter(self.fields)))
                raise Invalid(f"{name_of(path)} has {shape[0]:,} items, but {first} has {count:,}")
            count = shape[0]
            arrays.append(array)
        if all(map(operator.is_, arrays, found)):  # The next batch of the same form then needs no checks.
            self._last_forms = list(map(_FORM, arrays))
        return count, arrays

    def build(self, columns: Sequence[Array], revive: Revive) -> Any:
        """The mirror of `take`."""
        if self._plain_keys and revive in (as_sent, as_numpy):
            return {key: columns[index] for key, index in self._plain_keys}
        revived: list[Any] = [None] * len(columns)
        for index, leaf, column in zip(self._indices, self.fields.values(), columns, strict=True):
            revived[index] = revive(leaf, column)
        return self._layout.build(revived)

    def describe(self) -> dict[str, str]:
        return dict(zip(self.names, map(str, self.fields.values()), strict=True))

    def _skeleton(self) -> Any:
        return self._layout.build([np.empty(0)] * len(self.fields))

    def _misfit(self, given: Any, place: str) -> Invalid:
        """The error for a tree whose paths are not the table's."""
        causes, extra, absent = mismatch.compare(given, self._skeleton(), (place, "in the table"))
        causes += [f"{name_of(path)} ({self.fields[path]}) is missing" for path in absent]
        causes += [f"{name_of(path)} is not a field" for path in extra]
        known = ", ".join(map(name_of, list(self.fields)[:20]))
        return Invalid(f"{'; '.join(causes[:10])}. The table's fields are {known}")


class _LeafIndex(int):
    """A leaf's index, told apart from an integer in the tree."""


@functools.lru_cache(maxsize=64)
def schema_of(data: bytes, limits: Limits) -> Schema:
    return Schema(data, limits)


def infer(tree: Any, limits: Limits, *, batched: bool) -> Schema:
    """The schema of one item, or of the items of a batch."""

    def entry(leaf: Any, path: Path) -> tuple[str, str, tuple[int, ...]]:
        if batched:
            kind, dtype, array = _dissect_column(leaf, path)
            return kind, dtype, array.shape[1:]
        kind, dtype, array = dissect_at(np.asarray(leaf) if isinstance(leaf, int | float | complex) else leaf, path)
        return "numpy" if kind == "scalar" else kind, dtype, array.shape

    entries = [entry(leaf, path) for path, leaf in flatten(tree).items()]
    skeleton = Flat(map_leaves(lambda path, leaf: np.empty(0), tree), limits).layout.tree
    return schema_of(header.dumps((skeleton, entries)), limits)


def _rank(path: Path) -> list[tuple[bool, Any]]:
    return [(isinstance(key, str), key) for key in path]


def _dissect_column(leaf: Any, path: Path) -> tuple[str, str, Array]:
    if not leaves.is_array(leaf) or not leaf.ndim:
        what = "a 0-d array" if getattr(leaf, "ndim", None) == 0 else a_type(leaf)
        raise Invalid(
            f"{name_of(path)} must be an array or a tensor whose first axis is the batch, not {what}; "
            "for one step, pass np.array([value]), or use tb.NStep"
        )
    return dissect_at(leaf, path)


def _require_leaf(path: Path, field: Leaf, dtype: str, shape: tuple[int, ...]) -> None:
    if dtype != field.dtype:
        raise Invalid(f"{name_of(path)} has dtype {describe(dtype)}, but the table holds {describe(field.dtype)}")
    if shape != field.shape:
        raise Invalid(f"{name_of(path)} has items of shape {shape}, but the table holds {field.shape}")
