"""The walks over a tree's tagged form, as a layout holds it. `tree.py` makes that form from a user's tree.

A mapping is a dict, a small scalar is itself, and anything else is an array that starts with a tag: `["list", ...]`,
`["tuple", ...]`, `["int", hex]` or `["leaf", index]`.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import Limits
from tensorbroker.wire.records import Classes

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
KEYS = frozenset({str, int})


def check_tagged(node: Any, leaves: int, limits: Limits, depth: int = 0) -> None:
    """Raises unless a tagged form from a peer is sound. The walks below rely on this check."""
    if type(node) in SCALARS:
        return
    children: Collection[Any]
    if type(node) is dict and KEYS.issuperset(map(type, node)):
        children = node.values()
    else:
        match node:
            case ["list" | "tuple", *rest]:
                children = rest
            case ["leaf", int(index)] if 0 <= index < leaves:
                return
            case ["int", str(digits)] if _is_hex(digits):
                return
            case _:
                raise Invalid(f"the layout's tree holds the unknown node {quote(node)}")
    if depth >= limits.tree_depth:
        limits.check("tree_depth", depth + 1, "levels in one tree")
    if SCALARS.issuperset(map(type, children)):  # A long list of numbers needs no loop.
        return
    for child in children:
        # A model has thousands of leaves, so they are spared a call each.
        is_leaf = type(child) is list and len(child) == 2 and child[0] == "leaf"
        if not (is_leaf and type(child[1]) is int and 0 <= child[1] < leaves):
            check_tagged(child, leaves, limits, depth + 1)


def _is_hex(digits: str) -> bool:
    try:
        int(digits, 16)
    except ValueError:
        return False
    return True


def from_tagged(node: Any, leaves: Sequence[Any]) -> Any:
    """The mirror of `to_tagged`. `leaves` holds the leaf of each index."""
    if type(node) is dict:
        return {key: from_tagged(child, leaves) for key, child in node.items()}
    if type(node) is not list:
        return node
    if node[0] == "leaf":
        return leaves[node[1]]
    if node[0] == "int":
        return int(node[1], 16)
    children = [from_tagged(child, leaves) for child in node[1:]]
    return children if node[0] == "list" else tuple(children)


def from_named(node: Any, leaves: Sequence[Any], classes: Classes | None) -> Any:
    """`from_tagged`, for a tree that has named tuples."""
    if classes and type(node) is dict:
        return {key: from_named(child, leaves, classes.get(key)) for key, child in node.items()}
    if not classes or type(node) is not list or node[0] not in ("list", "tuple"):
        return from_tagged(node, leaves)
    children = [from_named(child, leaves, classes.get(index)) for index, child in enumerate(node[1:])]
    if node[0] == "list":
        return children
    own = classes.get(None)
    return own._make(children) if own and len(own._fields) == len(children) else tuple(children)


def leaf_paths(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], int]]:
    """The path and the index of each leaf, in the tree's order. A tied leaf comes under each of its paths."""
    if type(node) is list and node[0] == "leaf":
        yield path, node[1]
    elif type(node) is dict or (type(node) is list and node[0] != "int"):
        for key, child in node.items() if type(node) is dict else enumerate(node[1:]):
            yield from leaf_paths(child, (*path, key))


def renumber(node: Any, numbers: dict[int, int]) -> Any:
    """Numbers the leaves of a tagged form as they are met, in place. `numbers` gains the new index of each old one."""
    if type(node) is list and node[0] == "leaf":
        node[1] = numbers.setdefault(node[1], len(numbers))
    elif type(node) is dict or type(node) is list:
        for child in node.values() if type(node) is dict else node:
            renumber(child, numbers)
    return node


def lift_scalars(node: Any, first: int, scalars: list[Any]) -> Any:
    """A tagged form whose small scalars have become leaves, numbered from `first`. `scalars` gains them in order."""
    if type(node) is dict:
        return {key: lift_scalars(child, first, scalars) for key, child in node.items()}
    if type(node) is list and node[0] in ("list", "tuple"):
        return [node[0], *(lift_scalars(child, first, scalars) for child in node[1:])]
    if type(node) is list and node[0] == "leaf":
        return node
    scalars.append(node)
    return ["leaf", first + len(scalars) - 1]


def lower_scalars(node: Any, first: int, scalars: Sequence[Any]) -> Any:
    """The mirror of `lift_scalars`."""
    if type(node) is dict:
        return {key: lower_scalars(child, first, scalars) for key, child in node.items()}
    if node[0] == "leaf":
        return node if node[1] < first else scalars[node[1] - first]
    return [node[0], *(lower_scalars(child, first, scalars) for child in node[1:])]
