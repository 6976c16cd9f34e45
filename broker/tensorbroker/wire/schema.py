"""A table's schema: the layout of one item, with every leaf an array, or of a size that varies (`ragged.py`).

A batch travels as columns, in the order of their paths, so that the order of a dict's keys does not matter.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker._limits import Limits
from tensorbroker.wire import fitting, mismatch, numbers, ragged
from tensorbroker.wire.codec import Revive, as_numpy, as_sent
from tensorbroker.wire.dtypes import EXOTIC, STORAGE, Array
from tensorbroker.wire.layout import MAX_DIMENSIONS, Leaf, parse, place
from tensorbroker.wire.leaves import as_view, is_array
from tensorbroker.wire.tree import (
    Path,
    as_branch,
    dotted,
    find_columns,
    flatten,
    name_of,
    named_tuples_in,
    require_order,
)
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

_RAGGED = Column(np.dtype(object), (), 0)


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
    """A table's fields. It never changes, so any thread may use it."""

    def __init__(self, data: bytes, limits: Limits, tuple_names: bytes | None = None) -> None:
        self.data = data
        self.tuple_names = tuple_names  # The names are those of `records.py`, and are no part of `data`.
        self._layout = layout = parse(data, limits)
        item = layout.build([_LeafIndex(index) for index in range(len(layout.leaves))])
        found = flatten(item)
        indices = [index for index in found.values() if isinstance(index, _LeafIndex)]
        if not found or len(indices) != len(found) or sorted(indices) != list(range(len(layout.leaves))):
            raise Invalid("an item must hold at least one field, and every field must be an array or a tensor")
        self.fields: dict[Path, Leaf] = {path: layout.leaves[found[path]] for path in sorted(found, key=_rank)}
        for path, leaf in self.fields.items():
            is_sound = ragged.is_sound(leaf) if leaf.ragged else leaf.kind in ("numpy", "torch")
            if not is_sound or len(leaf.shape) >= MAX_DIMENSIONS - 1:
                raise Invalid(f"{name_of(path)} is a {leaf.kind} of {leaf}, which a table cannot hold")
        self.columns = [
            _RAGGED if leaf.ragged else Column(STORAGE[leaf.dtype], leaf.shape, leaf.nbytes)
            for leaf in self.fields.values()
        ]
        self.ragged = {index: leaf for index, leaf in enumerate(self.fields.values()) if leaf.ragged}  # By column.
        self._branches = {path[:depth] for path in found for depth in range(len(path))}
        self._named = named_tuples_in(layout.build([None] * len(found), tuple_names)) if tuple_names else {}
        self.names = [dotted(path) for path in self.fields]
        self.item_bytes = sum(column.nbytes for column in self.columns)  # This leaves out the ragged fields.
        self.holds_tensors = any(leaf.kind == "torch" for leaf in layout.leaves)
        self._indices = [found[path] for path in self.fields]
        # The rest lets `take` and `build` handle a flat dict of NumPy arrays without walking it.
        flat = all(len(path) == 1 for path in found)
        self._keys = {path[0]: column for column, path in enumerate(self.fields)} if flat else {}
        plain = all(leaf.kind == "numpy" and leaf.dtype not in EXOTIC for leaf in layout.leaves) and not self.ragged
        plain = plain and type(item) is dict and item.keys() == self._keys.keys()
        self._plain_keys = [(key, self._keys[key]) for key in item] if plain else []
        self._exact = [
            (dtype, shape, {} if shape or dtype.hasobject else numbers.sure_fits(dtype))
            for dtype, shape, _ in self.columns
        ]
        if any(leaf.ragged or leaf.dtype in EXOTIC for leaf in layout.leaves):
            self._exact = []
        self._exact_keys = [(key, *exact[:2]) for key, exact in zip(self._keys, self._exact, strict=False)]

    def require(self, other: "Schema") -> None:
        """Raises unless items of `other` fit a table of this schema."""
        if other.fields.keys() != self.fields.keys():
            raise self._misfit(other._skeleton(), "in the item")
        for path, leaf in self.fields.items():
            given = other.fields[path]
            if (leaf.ragged or given.ragged) and str(leaf) != str(given):
                raise Invalid(f"{name_of(path)} is {given}, but the table holds {leaf}")
            fitting.require_leaf(path, leaf, given.dtype, given.shape)

    def take(self, tree: Any, axes: int = 1) -> tuple[tuple[int, ...], list[Array]]:
        """The lengths of a tree's leading axes, and its columns, in which those axes have become one.

        The columns are views where they can be. It raises, naming the field, unless the tree fits.
        """
        if axes == 1 and (found := self._exact_columns(tree)):
            return (len(found[0]),), found
        if self._keys and type(tree) is dict and tree.keys() == self._keys.keys():
            found = list(map(tree.__getitem__, self._keys))
        else:
            skeleton, by_path = self._columns_in(tree, axes)
            if by_path.keys() != self.fields.keys():
                raise self._misfit(skeleton, "in the batch" if axes else "in the step")
            found = [by_path[path] for path in self.fields]
        return fitting.columns_of(self.fields, found if self.ragged else map(as_view, found), axes)

    def take_exact(self, step: Any) -> list[Array] | None:
        """The leaves of one step, by column, if each is an array or a number and needs no closer look. Else None."""
        found: list[Any]
        if not self._exact:
            return None
        if self._keys and type(step) is dict:
            found = [step.get(key) for key in self._keys] if len(step) == len(self._keys) else []
        else:
            require_order(self._named, step)
            by_path = flatten(step)
            found = [by_path.get(path) for path in self.fields] if len(by_path) == len(self.fields) else []
        for index, (leaf, (dtype, shape, fits)) in enumerate(zip(found, self._exact, strict=False)):
            if (kind := type(leaf)) in fits:
                least, most = fits[kind]
                if not least <= leaf <= most:
                    return None
                found[index] = np.asarray(leaf, dtype)
                continue
            if kind is not np.ndarray:
                found[index] = leaf = as_view(leaf)
            if type(leaf) is not np.ndarray or leaf.dtype != dtype or leaf.shape != shape:
                return None
        return found or None

    def take_part(self, tree: Any, axes: int) -> tuple[tuple[int, ...], dict[int, Array]]:
        """Like `take`, for a tree that has only some of the fields. The keys are the indices of their columns."""
        skeleton, by_path = self._columns_in(tree, axes)
        if not by_path or not by_path.keys() <= self.fields.keys():
            raise self._misfit(skeleton, "in the update", whole=False)
        indices = {path: index for index, path in enumerate(self.fields) if path in by_path}
        shape, columns = fitting.columns_of(
            {path: self.fields[path] for path in indices}, map(by_path.get, indices), axes
        )
        return shape, dict(zip(indices.values(), columns, strict=True))

    def build(self, columns: Sequence[Array], revive: Revive) -> Any:
        """The mirror of `take`."""
        if self._plain_keys and revive in (as_sent, as_numpy):
            return {key: columns[index] for key, index in self._plain_keys}
        revived: list[Any] = [None] * len(columns)
        for index, leaf, column in zip(self._indices, self.fields.values(), columns, strict=True):
            revived[index] = ragged.unpack(column, leaf, revive) if leaf.ragged else revive(leaf, column)
        return self._layout.build(revived, self.tuple_names)

    def describe(self) -> dict[str, str]:
        return dict(zip(self.names, map(str, self.fields.values()), strict=True))

    def _exact_columns(self, batch: Any) -> list[Any] | None:
        """The columns of a flat dict of arrays or tensors, if they need no closer look."""
        if type(batch) is not dict or len(batch) != len(self._exact_keys):
            return None
        found, count = [], None
        for key, dtype, shape in self._exact_keys:
            leaf = batch.get(key)
            if type(leaf) is not np.ndarray and type(leaf := as_view(leaf)) is not np.ndarray:
                return None
            count = count or leaf.shape[:1]
            if leaf.dtype != dtype or not count or leaf.shape != count + shape:
                return None
            found.append(leaf)
        return found

    def _skeleton(self) -> Any:
        return self._layout.build([np.empty(0)] * len(self.fields))

    def _columns_in(self, tree: Any, axes: int) -> tuple[Any, dict[Path, Any]]:
        def is_column(path: Path, node: Sequence[Any]) -> bool:
            """A list is a column where the table has a field, unless it holds dicts. Elsewhere, one is a misfit."""
            if path in self.fields:
                return not (node and isinstance(as_branch(node[0]), Mapping))
            if not node or is_array(node[0]) or isinstance(as_branch(node[0]), Mapping):
                return False
            if path not in self._branches:
                return True
            # The rows of a list must not pass for the columns of a branch.
            if axes and isinstance(node, list) and all(map(fitting.is_row, node)):
                raise Invalid(
                    f"{name_of(path)} is a list of rows, but the table has a field for each of a row's entries; "
                    "pass tuple(zip(*rows)), or create the table with an array there in like="
                )
            return False

        require_order(self._named, tree)
        found: dict[Path, Any] = {}
        return find_columns(tree, is_column, found, axes > 0), found

    def _misfit(self, given: Any, place: str, *, whole: bool = True) -> Invalid:
        """The error for a tree whose paths are not the table's."""
        causes, extra, absent = mismatch.compare(given, self._skeleton(), (place, "in the table"))
        causes += [f"{name_of(path)} ({self.fields[path]}) is missing" for path in absent if whole]
        causes += [f"{name_of(path)} is not a field" for path in extra]
        causes = causes or [f"there is no field {place}"]
        known = ", ".join(map(name_of, list(self.fields)[:20]))
        return Invalid(f"{'; '.join(causes[:10])}. The table's fields are {known}")


class _LeafIndex(int):
    """A leaf's index, told apart from an integer in the tree."""


@functools.lru_cache(maxsize=64)
def schema_of(data: bytes, limits: Limits, tuple_names: bytes | None = None) -> Schema:
    return Schema(data, limits, tuple_names)


def _rank(path: Path) -> list[tuple[bool, Any]]:
    return [(isinstance(key, str), key) for key in path]
