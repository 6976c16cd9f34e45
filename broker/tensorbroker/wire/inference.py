"""The fields of a table, from the first tree that is written to it, or from `like=`.

A list may be a branch or a column. It is a column if its entries could not be columns themselves, as numbers and
strings cannot. A list of arrays is a branch, unless the lengths of the other columns say otherwise.
"""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import Limits
from tensorbroker.wire import fitting, header, leaves, numbers, ragged
from tensorbroker.wire.codec import Flat
from tensorbroker.wire.records import is_named_tuple
from tensorbroker.wire.schema import Schema, schema_of
from tensorbroker.wire.tree import Path, as_branch, as_sendable, dotted, find_columns, map_leaves, name_of, nodes_of


def infer(tree: Any, limits: Limits, *, axes: int, ragged_names: Collection[str] = (), like: bool = False) -> Schema:
    """The schema of the items in a tree whose leaves have so many leading axes. In `like`, every list is a branch."""

    def is_column(lists_of_arrays: bool, path: Path, node: Any) -> bool:
        if dotted(path) in ragged_names or _is_text(node, path, axes):
            return True
        return not like and (_holds_only_items(node, axes) or (lists_of_arrays and _stacks(node)))

    found: dict[Path, Any] = {}
    skeleton = find_columns(tree, functools.partial(is_column, False), found, axes > 0)
    has_lists = any(isinstance(node, list | tuple) and _holds_only_items(node, axes) for node in found.values())
    if axes and (has_lists or not _agree(found)):
        stacked: dict[Path, Any] = {}
        other = find_columns(tree, functools.partial(is_column, True), stacked, True)
        if len(stacked) > 1 and _agree(stacked):
            skeleton, found = other, stacked
    if unknown := set(ragged_names).difference(map(dotted, found)):
        raise Invalid(
            f"ragged names {quote(min(unknown))}, which is not among the fields {quote([*map(dotted, found)])}"
        )

    def entry(leaf: Any, path: Path) -> tuple[Any, ...]:
        leaf = as_sendable(leaf, path) if leaves.is_foreign(leaf) else leaf
        if dotted(path) in ragged_names or _is_text(leaf, path, axes):
            return ragged.infer(leaf, axes, path).entry
        kind, dtype, array = fitting.dissect(leaf, path, axes)
        return "torch" if kind == "torch" else "numpy", dtype, array.shape[axes:]

    entries = [entry(leaf, path) for path, leaf in found.items()]
    flat = Flat(map_leaves(lambda path, leaf: np.empty(0), skeleton), limits, named=False)
    return schema_of(header.dumps((flat.layout.tree, entries)), limits, flat.names)


def _is_text(node: Any, path: Path, axes: int) -> bool:
    # Lists are branches, so a list of strings for each item would be read the other way round.
    if axes and isinstance(node, list | np.ndarray) and ragged.text_kind(node, axes + 1):
        raise Invalid(f"{name_of(path)} has several strings for each item, but a field of text holds one; join them")
    return ragged.text_kind(node, axes) is not None


def _holds_only_items(node: list[Any] | tuple[Any, ...], axes: int) -> bool:
    """Whether a list holds only numbers, at any depth, or arrays that lack the leading axes of a column.

    A tuple must hold its numbers directly. In a single step it is a branch, as Gymnasium's `Tuple` spaces are.
    """
    if isinstance(node, tuple):
        return bool(axes and node) and all(_dimensions(each) == 0 for each in node)
    below = nodes_of(node[:1] + node[-1:]).values()
    ends = [_dimensions(each) for each, branch in below if branch is None]
    are_lists = all(branch is None or _is_sequence(each) for each, branch in below)
    return are_lists and bool(ends) and all(end is not None and end < max(axes, 1) for end in ends)


def _is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple) and not is_named_tuple(node)


def _dimensions(leaf: Any) -> int | None:
    """Those of an array, and 0 for a number. Anything else has None."""
    if as_branch(leaf) is None:
        with contextlib.suppress(Invalid):
            return numbers.dissect(leaf)[2].ndim
    return None


def _stacks(node: Any) -> bool:
    if isinstance(node, list) and node and all(map(_dimensions, node)):
        with contextlib.suppress(Invalid):
            return bool(numbers.dissect(node))
    return False


def _agree(found: dict[Path, Any]) -> bool:
    """Whether all the columns are equally long."""
    try:
        return len({len(leaves.from_foreign(each) if leaves.is_foreign(each) else each) for each in found.values()}) < 2
    except (TypeError, ValueError, RuntimeError):
        return False
