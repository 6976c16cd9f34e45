"""Holds the leaves that a user passes to the fields of a table, and names the first that does not fit."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type, quote
from tensorbroker.wire import leaves, ragged
from tensorbroker.wire.codec import dissect_at
from tensorbroker.wire.dtypes import EXOTIC, NAMES, STORAGE, Array, describe
from tensorbroker.wire.layout import Leaf
from tensorbroker.wire.tree import Path, name_of

_NUMBERS = frozenset({bool, int, float, complex})


def columns_of(fields: Mapping[Path, Leaf], found: Iterable[Any], axes: int) -> tuple[tuple[int, ...], list[Array]]:
    shape: tuple[int, ...] = ()
    columns: list[Array] = []
    for (path, field), array in zip(fields.items(), found, strict=True):
        if field.ragged:
            array = ragged.pack(array, axes, path, field)
        else:
            dtype = NAMES.get(array.dtype) if type(array) is np.ndarray and array.ndim >= axes else None
            if dtype is None:
                _, dtype, array = dissect(array, path, axes, field)
            if dtype != field.dtype or array.shape[axes:] != field.shape:
                require_leaf(path, field, dtype, array.shape[axes:])
        if not axes:
            columns.append(array[None])
            continue
        # An empty list cannot show the length of its second axis.
        if columns and array.shape[:axes] != shape and (array.shape[0] or shape[0]):
            own, first = (" x ".join(f"{length:,}" for length in each) for each in (array.shape[:axes], shape))
            raise Invalid(f"{name_of(path)} has {own} items, but {name_of(next(iter(fields)))} has {first}")
        shape = max(shape, array.shape[:axes])
        columns.append(array if axes == 1 else array.reshape(math.prod(shape), *array.shape[axes:]))
    return shape, columns


def dissect(leaf: Any, path: Path, axes: int, field: Leaf | None = None) -> tuple[str, str, Array]:
    """A leaf's kind, dtype and data. A Python number has no dtype, so it takes its field's if that can hold it."""
    if axes and (not leaves.is_array(leaf) or leaf.ndim < axes):
        what = f"a {leaf.ndim}-d array" if hasattr(leaf, "ndim") else a_type(leaf)
        leading = "first axis is the batch" if axes == 1 else f"first {axes} axes count the items"
        raise Invalid(
            f"{name_of(path)} must be an array or a tensor whose {leading}, not {what}; "
            "pass np.array([value]), or for one step use tb.NStep, or a stream with no num_envs"
        )
    if isinstance(leaf, np.generic) and (name := NAMES.get(leaf.dtype)):
        return "scalar", name, np.asarray(leaf)
    if isinstance(leaf, int | float | complex):
        dtype = STORAGE[field.dtype] if field and field.dtype not in EXOTIC else None
        try:
            leaf = np.asarray(leaf, dtype if dtype is not None and type(leaf) in numbers_for(dtype, ()) else None)
        except OverflowError:
            raise Invalid(f"{name_of(path)} is {quote(leaf)}, which does not fit the table's {dtype}") from None
    return dissect_at(leaf, path)


@functools.lru_cache(maxsize=256)
def numbers_for(dtype: np.dtype[Any], shape: tuple[int, ...]) -> set[type]:
    """The types of number that a field takes: NumPy's own for its dtype, and those of Python's that it can hold."""
    python = {kind for kind in _NUMBERS if np.result_type(dtype, kind()) == dtype}
    return set() if shape else {*python, dtype.type} if dtype.isnative else python


def require_leaf(path: Path, field: Leaf, dtype: str, shape: tuple[int, ...]) -> None:
    if dtype != field.dtype:
        raise Invalid(f"{name_of(path)} has dtype {describe(dtype)}, but the table holds {describe(field.dtype)}")
    if shape != field.shape:
        raise Invalid(f"{name_of(path)} has items of shape {shape}, but the table holds {field.shape}")
