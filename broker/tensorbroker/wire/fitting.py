"""Holds the leaves that a user passes to the fields of a table, and names the first that does not fit."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type
from tensorbroker.wire import numbers, ragged
from tensorbroker.wire.dtypes import NAMES, STORAGE, Array, describe
from tensorbroker.wire.layout import Leaf
from tensorbroker.wire.tree import Path, name_of

_LISTS = list, tuple


def columns_of(fields: Mapping[Path, Leaf], found: Iterable[Any], axes: int) -> tuple[tuple[int, ...], list[Array]]:
    shape: tuple[int, ...] = ()
    columns: list[Array] = []
    for (path, field), array in zip(fields.items(), found, strict=True):
        if field.ragged:
            array = ragged.pack(array, axes, path, field)
        elif type(array) is not np.ndarray or NAMES.get(array.dtype) != field.dtype or array.ndim < axes:
            array = _column(array, path, axes, field)
        elif array.shape[axes:] != field.shape:
            require_leaf(path, field, field.dtype, array.shape[axes:])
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


def _column(given: Any, path: Path, axes: int, field: Leaf) -> Array:
    is_list = isinstance(given, _LISTS)
    if axes and (is_list or (type(given) is np.ndarray and given.dtype.hasobject and given.ndim)) and not len(given):
        return np.empty((0,) * axes + field.shape, STORAGE[field.dtype])
    _, dtype, array = dissect(given, path, axes)
    if array.shape[axes:] != field.shape:
        if not is_list:
            require_leaf(path, field, field.dtype, array.shape[axes:])
        raise Invalid(
            f"{name_of(path)} is {a_type(given)} of {len(given):,}, which makes items of shape {array.shape[axes:]}, "
            f"but the table holds an array of shape {field.shape}"
        )
    return array if dtype == field.dtype else numbers.fit_field(array, dtype, field.dtype, path)


def dissect(leaf: Any, path: Path, axes: int) -> numbers.Numbers:
    """A leaf's kind, dtype and data, if it has so many leading axes."""
    try:
        found = numbers.dissect(leaf)
    except Invalid as error:
        raise Invalid(f"{name_of(path)}: {error}") from None
    if found[2].ndim < axes:
        what = f"a {found[2].ndim}-d array" if hasattr(leaf, "ndim") else a_type(leaf)
        leading = "first axis is the batch" if axes == 1 else f"first {axes} axes count the items"
        raise Invalid(
            f"{name_of(path)} must be an array, a tensor or a list whose {leading}, not {what}; "
            "pass [value], or for one step use tb.NStep, or a stream with no num_envs"
        )
    return found


def require_leaf(path: Path, field: Leaf, dtype: str, shape: tuple[int, ...]) -> None:
    if dtype != field.dtype:
        raise Invalid(f"{name_of(path)} has dtype {describe(dtype)}, but the table holds {describe(field.dtype)}")
    if shape != field.shape:
        raise Invalid(f"{name_of(path)} has items of shape {shape}, but the table holds {field.shape}")


def is_row(node: Any) -> bool:
    """Whether it is a list or a plain tuple of numbers."""
    return type(node) in _LISTS and bool(node) and isinstance(node[0], int | float | np.number | np.bool_)
