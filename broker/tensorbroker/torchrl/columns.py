"""TensorDicts as a table's columns, and back.

A column is a tensor with one first axis, or an array of objects: strings, bytes, or the tensors of a ragged field.
A nested TensorDict with batch dimensions of its own, such as one of agents, gets one more field, `BATCH_SIZE`. That
takes no bytes, and its shape tells those dimensions to a learner that has never seen what the writers were given.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    is_tensor_collection,
    is_tensorclass,
    lazy_stack,
)

import tensorbroker as tb

Key = tuple[str, ...]
Columns = dict[Key, Any]

BATCH_SIZE = "_batch_size"


def as_tensordict(data: Any) -> Any:
    if not is_tensor_collection(data):
        raise tb.Invalid(
            f"a TorchRL buffer takes a TensorDict, not {type(data).__name__}; wrap it in TensorDict(data, batch_size)"
        )
    return data.to_tensordict(retain_none=False) if is_tensorclass(data) else data


def columns_of(data: Any, ragged: Collection[str]) -> Columns:
    """The entries of a TensorDict, with its batch dimensions made one. They are views where they can be."""
    return dict(_walk(data, (), data.ndim, data.batch_size.numel(), ragged))


def rows_of(columns: Columns, rows: Any) -> Columns:
    """Some rows of each column, by a slice or an array of indices."""
    return {key: column[rows] for key, column in columns.items()}


def tree_of(columns: Columns) -> dict[str, Any]:
    """The nested dict that a table takes."""
    tree: dict[str, Any] = {}
    for key, column in columns.items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = column.tolist() if isinstance(column, np.ndarray) else column
    return tree


def keys_of(tree: Any, key: Key = ()) -> set[Key]:
    if not isinstance(tree, Mapping):
        return {key}
    return {leaf for name, child in tree.items() for leaf in keys_of(child, (*key, name))}


def tensordict_of(tree: Any, shape: tuple[int, ...], device: Any, ragged: Collection[str]) -> Any:
    """A sample's data, whose leaves begin with `shape`. With ragged fields it is a lazy stack of its steps."""
    if not isinstance(tree, Mapping):
        raise tb.Invalid("the items of this table are not dicts, so they make no TensorDict; sample the table itself")
    left_out: Columns = {}
    dense = _build(tree, (), shape, device, ragged, left_out)
    return _with_ragged(dense, left_out) if left_out else dense


def name_of(key: Key) -> str:
    return repr(key if key[1:] else key[0])


def _walk(data: Any, path: Key, axes: int, count: int, ragged: Collection[str]) -> Iterator[tuple[Key, Any]]:
    names = list(data.keys())
    if partial := ", ".join(sorted(name_of((*path, name)) for name in _all_names(data).difference(names))):
        warnings.warn(f"only some members of a lazy stack have {partial}, which a table cannot store", stacklevel=1)
    for name in names:
        key = (*path, name)
        if ".".join(key) in ragged:
            yield key, _objects([torch.as_tensor(step.get(name)) for step in _steps(data, axes)])
            continue
        try:
            value = data.get(name)
        except RuntimeError as error:  # This is how a lazy stack says that its members' shapes differ.
            raise _uneven(key) from error
        if isinstance(value, torch.Tensor):
            if value.is_nested:
                raise _uneven(key)
            yield key, value.detach().reshape(count, *value.shape[axes:]).cpu()
        elif isinstance(value, NonTensorData | NonTensorStack):
            yield key, _non_tensor(value, key, axes, count)
        else:
            value = as_tensordict(value)
            if value.ndim > data.ndim:
                yield (*key, BATCH_SIZE), torch.empty(count, *value.batch_size[axes:], 0, dtype=torch.uint8)
            yield from _walk(value, key, axes, count, ragged)


def _all_names(data: Any) -> set[str]:
    """A lazy stack's own keys are only those that all its members share."""
    if isinstance(data, LazyStackedTensorDict):
        return {name for member in data.tensordicts for name in _all_names(member)}
    return set(data.keys())


def _steps(data: Any, axes: int) -> list[Any]:
    return [step for row in data.unbind(0) for step in _steps(row, axes - 1)] if axes else [data]


def _non_tensor(value: Any, key: Key, axes: int, count: int) -> Any:
    """Text stays text, and numbers become a tensor."""
    items = value.tolist()
    for _ in range(axes - 1):
        items = [item for row in items for item in row]
    kinds = set(map(type, items))
    if all(issubclass(kind, str) for kind in kinds) or all(issubclass(kind, bytes) for kind in kinds):
        return _objects(items)
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        return torch.as_tensor(np.array(items))
    raise tb.Invalid(
        f"{name_of(key)} holds {' and '.join(sorted(kind.__name__ for kind in kinds))}, but beside tensors a table "
        f"holds only one string, bytes or number for each step; leave it out with data.exclude({name_of(key)})"
    )


def _objects(items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items))


def _uneven(key: Key) -> tb.Invalid:
    return tb.Invalid(
        f"the shape of {name_of(key)} varies. If only its first dimension does, from step to step, make the table "
        f"with ragged=[{'.'.join(key)!r}]; otherwise pad it"
    )


def _build(
    tree: Mapping[str, Any], path: Key, shape: tuple[int, ...], device: Any, ragged: Collection[str], left_out: Columns
) -> Any:
    if BATCH_SIZE in tree:
        shape = tuple(tree[BATCH_SIZE].shape[:-1])
    entries = {}
    for name, value in tree.items():
        key = (*path, name)
        if isinstance(value, Mapping):
            entries[name] = _build(value, key, shape, device, ragged, left_out)
        elif not isinstance(value, list | tuple):
            entries[name] = torch.as_tensor(value)
        elif ".".join(key) in ragged:
            left_out[key] = value
        else:
            entries[name] = _text(value, key)
    entries.pop(BATCH_SIZE, None)
    return TensorDict(entries, shape, device=device)


def _text(value: Any, key: Key) -> Any:
    if isinstance(value, list | tuple):
        return NonTensorStack(*(_text(item, key) for item in value))
    if not isinstance(value, str | bytes):
        raise tb.Invalid(f"{name_of(key)} is a list or a tuple of arrays, which no TensorDict holds; store a dict")
    return NonTensorData(value)


def _with_ragged(data: Any, ragged: Columns) -> Any:
    if data.ndim:
        return lazy_stack([_with_ragged(row, rows_of(ragged, index)) for index, row in enumerate(data.unbind(0))])
    for key, value in ragged.items():
        data.set(key, torch.as_tensor(value))
    return data
