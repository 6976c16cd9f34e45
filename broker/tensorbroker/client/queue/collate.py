"""Makes one batch of a queue's items."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.buffers import Buffers
from tensorbroker.wire import NAMES, Array, Leaf, Limits, Revive, Value, leaves, mismatch, numbers
from tensorbroker.wire.codec import as_sent, decode, dissect_at
from tensorbroker.wire.dtypes import STORAGE
from tensorbroker.wire.form import form_of
from tensorbroker.wire.tree import (
    Path,
    as_sendable,
    map_leaves,
    name_of,
    named_tuples_in,
    outline,
    require_order,
    zip_leaves,
)


class _Unstacked:
    def __init__(self, leaf: Leaf, array: Array) -> None:
        self.leaf, self.array = leaf, array


Runs = Sequence[tuple[bytes | None, int, int]] | None
"""The form, the count and the first offset of the items in each of a reply's values. One with no form is one item."""


def items_in(values: Sequence[Value], runs: Runs, limits: Limits, revive: Revive) -> list[Any]:
    """Each item by itself. One of a run is copied, so that keeping it pins no other."""
    items = []
    for value, (data, count, start) in zip(values, runs or [(None, 1, 0)] * len(values), strict=True):
        if data is None:
            items.append(decode(value, limits, revive))
        else:
            form = form_of(data, limits)
            rows, stride = value.view(start, count * form.stride), form.stride
            items += [form.item(bytearray(rows[n * stride : (n + 1) * stride]), revive) for n in range(count)]
    return items


def stack(values: Sequence[Value], runs: Runs, limits: Limits, buffers: Buffers, revive: Revive) -> Any:
    """One tree, with a new first axis on each leaf. Numbers become arrays; strings, bytes and None become lists."""
    if runs and (data := runs[0][0]) is not None and all(run[0] == data for run in runs):
        rows = [
            (value.view(start, value.size - start), count)
            for value, (_, count, start) in zip(values, runs, strict=True)
        ]
        form = form_of(data, limits)
        if not form.layout.has_names or form.names_agree(rows):
            return form.stack(rows, buffers.take, revive)
    items = items_in(values, runs, limits, _unstacked)
    if named := named_tuples_in(items[0]):
        for item in items:
            require_order(named, item)
    stacked = {path: _stack_leaves(path, nodes, buffers, revive) for path, nodes in zip_leaves(items)}
    return map_leaves(lambda path, _: stacked[path], items[0])


def _unstacked(leaf: Leaf, array: Array) -> Any:
    return _Unstacked(leaf, array) if leaf.kind in ("numpy", "torch", "scalar") else as_sent(leaf, array)


def _stack_leaves(path: Path, nodes: Sequence[Any], buffers: Buffers, revive: Revive) -> Any:
    first, form = nodes[0], _form(nodes[0])
    for node in nodes:
        if _form(node) != form:
            raise _unstackable(path, _difference(path, first, node))
    if not any(type(node) is _Unstacked for node in nodes):
        if type(form) is tuple and (array := np.array(nodes)).dtype in NAMES:
            return revive(Leaf("numpy", NAMES[array.dtype], array.shape, array.nbytes), array)
        return list(nodes)
    try:
        kind, dtype, arrays = numbers.unify([_numbers(node) for node in nodes])
    except Invalid as error:
        raise _unstackable(path, error) from None
    leaf = next(node.leaf for node in nodes if type(node) is _Unstacked)
    out = buffers.take((len(nodes), *leaf.shape), STORAGE[dtype])
    np.stack(arrays, out=out)
    return revive(leaf._replace(kind=kind, dtype=dtype), out)


def _unstackable(path: Path, cause: object) -> Invalid:
    return Invalid(f'cannot stack {name_of(path)}: {cause}; use collate="list" for items that vary')


def _numbers(node: Any) -> numbers.Numbers:
    return (node.leaf.kind, node.leaf.dtype, node.array) if type(node) is _Unstacked else numbers.dissect(node)


def _form(node: Any) -> object:
    """What the nodes at one path must share: the shape of numbers, a branch's outline, or else None."""
    if type(node) is _Unstacked:
        return node.leaf.shape
    return () if isinstance(node, int | float | complex) else outline(node)


def _words(node: Any) -> str:
    if type(node) is _Unstacked:
        return str(node.leaf)
    if outline(node) is not None:
        return mismatch.describe(node, node)
    return "text or None" if _form(node) is None else "a number"


def _difference(path: Path, first: Any, other: Any) -> str:
    if isinstance(first, dict) and isinstance(other, dict):
        trees = (map_leaves(lambda _, leaf: getattr(leaf, "array", leaf), node) for node in (first, other))
        places = "in one item", "in another"
        causes = mismatch.compare(next(trees), next(trees), places, name=lambda rest: name_of(path + rest)).causes
        alone = [key for key in first | other if (key in first) != (key in other)]
        return "; ".join([*causes[:3], f"only some items have the keys {quote(alone)}"])
    return f"one item has {_words(first)} and another {_words(other)}"


def revive_arrays(tree: Any, revive: Revive) -> Any:
    """What a user's collate function returned, with its arrays and tensors passed through `revive`."""

    def revive_leaf(path: Path, leaf: Any) -> Any:
        if not leaves.is_array(plain := as_sendable(leaf, path)):
            return leaf
        kind, dtype, array = dissect_at(plain, path)
        return revive(Leaf(kind, dtype, array.shape, array.nbytes), np.require(array, requirements=["C", "W"]))

    return map_leaves(revive_leaf, tree, keep_types=True)
