"""Says why two trees have different paths, where their dotted names would hide it.

The name 'a.0' stands for an element of a tuple, for the keys 0 and "0", and for the one key "a.0".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorbroker._errors import a_type, quote
from tensorbroker.wire.leaves import is_array
from tensorbroker.wire.tree import BranchOf, Path, as_branch, dotted, flatten, name_of, nodes_of, outline


class Mismatch(NamedTuple):
    """Sentences, and the paths of leaves that only one tree has. A path is left out if the other has its name."""

    causes: list[str]
    only_first: list[Path]
    only_second: list[Path]


def compare(
    first: Any,
    second: Any,
    places: tuple[str, str],
    branch_of: BranchOf = as_branch,
    name: Callable[[Path], str] = name_of,
) -> Mismatch:
    """`places` says where each tree is, such as "in the batch". Two trees with the same paths have no causes."""
    trees = first, second
    nodes = [nodes_of(tree, branch_of) for tree in trees]
    paths = [flatten(tree, branch_of) for tree in trees]
    alone = [[path for path in paths[side] if path not in paths[1 - side]] for side in (0, 1)]
    names = [{dotted(path): path for path in side if path} for side in alone]
    causes: dict[tuple[Path, bool], str] = {}  # A fork of the trees has one cause, however many leaves lie below it.
    for side in 0, 1:
        for path in alone[side]:
            fork = next(path[:depth] for depth in range(len(path), -1, -1) if path[:depth] in nodes[1 - side])
            twin = names[1].get(dotted(path)) if path and not side else None
            one, other = nodes[0][fork], nodes[1][fork]
            if _kind(one[1]) != _kind(other[1]):
                if (fork, False) not in causes:
                    found = f"{describe(*one)} {places[0]}, but {describe(*other)} {places[1]}"
                    causes[fork, False] = f"{name(fork)} is {found}"
            elif twin is not None and (fork, True) not in causes:
                causes[fork, True] = _respelled(path, twin, places, name)
    unnamed = [[path for path in alone[side] if dotted(path) not in names[1 - side]] for side in (0, 1)]
    return Mismatch(list(causes.values()), *unnamed)


def describe(node: Any, branch: Any) -> str:
    """What kind of node it is. `branch` holds its children, and is None for a leaf."""
    if branch is None:
        return "an array" if is_array(node) else "None" if node is None else a_type(node)
    if isinstance(keys := outline(branch), int):
        return f"{'a list' if isinstance(branch, list) else 'a tuple'} of {keys}"
    what = "a dict" if node is branch else "a module" if type(branch) is dict else a_type(node)
    return f"{what} with the keys {quote(list(keys or ()))}"


def _kind(branch: Any) -> str:
    return "leaf" if branch is None else "sequence" if isinstance(branch, list | tuple) else "mapping"


def _respelled(path: Path, twin: Path, places: tuple[str, str], name: Callable[[Path], str]) -> str:
    """For two paths of one dotted name, which part at a key."""
    depth = next(depth for depth, (one, other) in enumerate(zip(path, twin, strict=False)) if one != other)
    one, other = path[depth], twin[depth]
    if str(one) == str(other):
        keys = [f"the {'string' if isinstance(key, str) else 'integer'} key {quote(key)}" for key in (one, other)]
    else:
        keys = [
            f"the one dotted key {quote(rest[0])}" if len(rest) == 1 else f"the nested keys {_subscripts(rest)}"
            for rest in (path[depth:], twin[depth:])
        ]
    return f"{name(path[:depth])} has {keys[0]} {places[0]}, but {keys[1]} {places[1]}"


def _subscripts(path: Path) -> str:
    return "".join(f"[{quote(key)}]" for key in path)
