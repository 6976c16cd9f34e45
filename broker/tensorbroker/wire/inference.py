"""The fields of a table, from the first tree that is written to it, or from `like=`.

A list may be a branch or a column. It is a column if its entries could not be columns themselves, as numbers and
strings cannot. A list of arrays is a branch, unless the lengths of the other columns say otherwise, or those too are
lists.
"""

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, log, quote
from tensorbroker._limits import Limits
from tensorbroker.wire import fitting, header, leaves, numbers, ragged
from tensorbroker.wire.codec import Flat
from tensorbroker.wire.records import is_named_tuple
from tensorbroker.wire.schema import Schema, schema_of
from tensorbroker.wire.tree import Path, as_branch, as_sendable, dotted, find_columns, map_leaves, name_of, nodes_of


def infer(tree: Any, limits: Limits, *, axes: int, ragged_names: Collection[str] = (), like: bool = False) -> Schema:
    """The schema of the items in a tree whose leaves have so many leading axes. In `like`, every list is a branch."""

    def read(stacked: tuple[type, ...]) -> tuple[Any, dict[Path, Any]]:
        """The tree and its columns, if sequences of these types are columns where they hold arrays of one shape."""

        def is_column(path: Path, node: Any) -> bool:
            if dotted(path) in ragged_names or _is_text(node, path, axes):
                return True
            return not like and (_holds_only_items(node, axes) or (isinstance(node, stacked) and _stacks(node)))

        columns: dict[Path, Any] = {}
        return find_columns(tree, is_column, columns, axes > 0), columns

    skeleton, found = read(())
    if axes:
        listed = {type(node) for node in found.values() if _is_sequence(node) and _holds_only_items(node, axes)}
        readings = map(read, [tuple(listed)] if len(_lengths(found)) == 1 else [(list,), (list, tuple)])
        fitting_ones = (each for each in readings if len(each[1]) > 1 and len(_lengths(each[1])) == 1)
        skeleton, found = next(fitting_ones, (skeleton, found))
        _warn_of_rows(skeleton, _lengths(found))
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
    if leaf is None:  # It stands among numbers, and will be named as the fault.
        return 0
    if as_branch(leaf) is None:
        with contextlib.suppress(Invalid):
            return numbers.dissect(leaf)[2].ndim
    return None


def _stacks(node: Any) -> bool:
    if node and all(map(_dimensions, node)):
        with contextlib.suppress(Invalid):
            return bool(numbers.dissect(node))
    return False


def _lengths(found: dict[Path, Any]) -> set[int]:
    """Those of the columns. There are none if anything is no column."""
    try:
        return {len(leaves.from_foreign(each) if leaves.is_foreign(each) else each) for each in found.values()}
    except (TypeError, ValueError, RuntimeError):
        return set()


def _warn_of_rows(skeleton: Any, lengths: set[int]) -> None:
    for path, (node, _) in nodes_of(skeleton).items():
        if path and isinstance(node, list) and len(node) > 1 and lengths == {len(node)}:
            log.warning(
                "the list %s is as long as its batch, but each of its entries becomes a field of the table; "
                "if they are the batch's items, stack them",
                name_of(path),
            )
