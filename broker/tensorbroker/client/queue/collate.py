"""Makes one batch of a queue's items."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.buffers import Buffers
from tensorbroker.wire import leaves
from tensorbroker.wire.codec import Revive, as_sent, decode
from tensorbroker.wire.dtypes import NAMES, Array
from tensorbroker.wire.layout import Leaf, Path, name_of
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.value import Value


class _Raw:
    def __init__(self, leaf: Leaf, array: Array) -> None:
        self.leaf, self.array = leaf, array


def stack(values: Sequence[Value], limits: Limits, buffers: Buffers, revive: Revive) -> Any:
    """One tree, with a new first axis on each leaf. Numbers become arrays; strings, bytes and None become lists."""
    return _merge([decode(value, limits, _raw) for value in values], (), buffers, revive)


def _raw(leaf: Leaf, array: Array) -> Any:
    return _Raw(leaf, array) if leaf.kind in ("numpy", "torch", "scalar") else as_sent(leaf, array)


def _merge(nodes: Sequence[Any], path: Path, buffers: Buffers, revive: Revive) -> Any:
    first, form = nodes[0], _form(nodes[0])
    for node in nodes:
        if _form(node) != form:
            raise Invalid(
                f"cannot stack {name_of(path)}: one item has {form} and another {_form(node)}; "
                'use collate="list" for items that vary'
            )
    if isinstance(first, dict):
        return {key: _merge([node[key] for node in nodes], (*path, key), buffers, revive) for key in first}
    if isinstance(first, list | tuple):
        groups = enumerate(zip(*nodes, strict=True))
        return type(first)(_merge(group, (*path, index), buffers, revive) for index, group in groups)
    if isinstance(first, _Raw):
        out = buffers.take((len(nodes), *first.leaf.shape), first.array.dtype)
        np.stack([node.array for node in nodes], out=out)
        return revive(first.leaf._replace(kind="torch" if first.leaf.kind == "torch" else "numpy"), out)
    if isinstance(first, int | float | complex) and (array := np.array(nodes)).dtype in NAMES:
        return revive(Leaf("numpy", NAMES[array.dtype], array.shape, array.nbytes), array)
    return list(nodes)


def _form(node: Any) -> str:
    if isinstance(node, dict):
        return f"the keys {sorted(map(quote, node))}"
    if isinstance(node, list | tuple):
        return f"{len(node)} elements"
    if isinstance(node, _Raw):
        return str(node.leaf)
    return "a number" if isinstance(node, int | float | complex) else "text or None"


def revive_arrays(tree: Any, revive: Revive) -> Any:
    """What a user's collate function returned, with its arrays and tensors passed through `revive`."""
    if leaves.is_array(tree):
        kind, dtype, array = leaves.dissect(tree)
        return revive(Leaf(kind, dtype, array.shape, array.nbytes), np.require(array, requirements=["C", "W"]))
    if isinstance(tree, dict):
        moved = copy.copy(tree)
        moved.update({key: revive_arrays(child, revive) for key, child in tree.items()})
        return moved
    if isinstance(tree, list | tuple):
        make: Callable[[list[Any]], Any] = getattr(tree, "_make", type(tree))  # a named tuple stays one
        return make([revive_arrays(child, revive) for child in tree])
    return tree
