"""The arguments of `NStep.add`, as arrays whose first axis is the environments."""

from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.wire import EXOTIC, NAMES, Array, leaves, mismatch, numbers, ragged
from tensorbroker.wire.tree import Path, as_branch, find_columns

Leaves = dict[Path, Array]

_SCALARS = frozenset({float, bool, np.float32, np.float64, np.int64, np.bool_})


def take_apart(fields: dict[str, Any], num_envs: int | None) -> tuple[Any, Leaves]:
    """A tree in plain branches, and its leaves. A list stands for an array, and so does a tuple of environments."""

    def is_column(path: Path, node: Any) -> bool:
        return isinstance(node, list) or bool(num_envs and node and all(map(_is_single, node)))

    found: dict[Path, Any] = {}
    skeleton = find_columns(fields, is_column, found, num_envs is not None)
    return skeleton, {path: batched(path, leaf, num_envs) for path, leaf in found.items()}


def _is_single(node: Any) -> bool:
    return as_branch(node) is None and not getattr(node, "ndim", leaves.is_foreign(node))


def batched(path: Path, value: Any, num_envs: int | None) -> Array:
    """Text becomes an array of objects."""
    leaf = value if type(value) is np.ndarray and value.dtype in NAMES else _as_array(path, value, num_envs)
    if num_envs is None:
        return leaf[None]
    if leaf.shape[:1] != (num_envs,):
        raise Invalid(f"{name(path)} has shape {leaf.shape}, but its first axis must be num_envs={num_envs}")
    return leaf


def _as_array(path: Path, value: Any, num_envs: int | None) -> Array:
    if type(value) in _SCALARS or (type(value) is int and value.bit_length() < 64):
        return np.asarray(value)
    if not isinstance(value, bytearray) and (ragged.text_kind(value, 0) or (num_envs and ragged.text_kind(value, 1))):
        text = np.array(value, object)
        if text.ndim > 1 or not all(isinstance(each, str | bytes) for each in text.flat):
            raise Invalid(f"{name(path)} must hold one string for each environment, or only numbers")
        return text
    try:
        if leaves.is_tensor(value) or isinstance(value, np.ma.MaskedArray):
            return numbers.plain(value)
        kind, dtype, array = numbers.dissect(value)
        if dtype not in EXOTIC:
            return array
        return numbers.plain(value) if kind == "torch" else np.asarray(leaves.revive("numpy", dtype, array))
    except Invalid as error:
        raise Invalid(f"{name(path)} must hold numbers or text, and can't be made a NumPy array: {error}") from None


def conformed(path: Path, leaf: Array, shape: tuple[int, ...], dtype: np.dtype[Any], since: str) -> Array:
    """A leaf in the dtype that its field has had `since` some time. Each environment's part must have this shape."""
    if leaf.dtype == dtype and leaf.shape[1:] == shape:
        return leaf
    now, before = (
        "text" if each.hasobject else f"{each} of shape {own}"
        for each, own in ((leaf.dtype, leaf.shape[1:]), (dtype, shape))
    )
    misfit = f"{name(path)} is {now}, but {since} it was {before}"
    if leaf.shape[1:] != shape or leaf.dtype.hasobject or dtype.hasobject:
        raise Invalid(misfit)
    try:
        _, given, array = leaves.dissect(leaf)
        return numbers.fit(array, given, leaves.dissect(np.empty(0, dtype))[1]).view(dtype)
    except Invalid as error:
        remedy = "the first step fixes its dtype, as like= does a table's, so pass a wider one there"
        raise Invalid(f"{misfit}, and {error}; {remedy}") from None


def require_same_branches(given: Any, known: Any, places: tuple[str, str]) -> None:
    """Raises if the paths differ in a way that naming one of them would not explain."""
    if causes := mismatch.compare(given, known, places, name=name).causes:
        raise Invalid("; ".join(causes[:10]))


def name(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:]) if path else "the step"
