"""Every walk over a user's tree. No other module says what a branch is.

A branch is a mapping, a list, a tuple, or a record that can be seen as a mapping (`records.py`), and anything else is a
leaf. A caller that draws the line elsewhere passes its own `branch_of`. Every walk over a user's tree descends through
`_children`, which refuses a tree that is too deep.
"""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
)
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded, quote
from tensorbroker._limits import DEEPEST, Limits
from tensorbroker.wire.leaves import array_types, dissect, from_foreign, is_array, is_foreign
from tensorbroker.wire.records import Entries, Fields, fields_of, is_named_tuple, is_tensordict
from tensorbroker.wire.tagged import KEYS, SCALARS

Path = tuple[Any, ...]
BranchOf = Callable[[Any], Any]
Slot = tuple[Path, Any, Any]
"""A leaf's path, the leaf, and the branch that holds it. No branch holds a tree that is one leaf."""

NUMBERS = frozenset({bool, int, float})
LISTED = "OUST"  # An array of these kinds of dtype, which are objects and text, travels as a list.

_SEQUENCES = list, tuple
_BRANCHES = dict, list, tuple, Mapping
_USUAL_BRANCHES = frozenset({dict, list, tuple})
_USUAL_LEAVES = SCALARS | {np.ndarray}
_NOT_RECORDS = "__array__", "__dlpack__", "named_parameters"  # A dataclass with one of these is an array or a module.
_COLUMN = np.empty(0)
_INLINE_TEXT = 256  # Longer strings and bytes are leaves, which keeps headers small.
_LONGEST_SIGNATURE = 400  # This also bounds the depth of `sign`, which adds two entries at each level.


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def name_of(path: Path) -> str:
    return quote(dotted(path)) if path else "the value"


def as_branch(node: Any) -> Any:
    """The mapping, list or tuple that holds a node's children, or None if the node is a leaf."""
    kind: Any = type(node)
    if kind in _USUAL_LEAVES:
        return None
    return node if kind in _USUAL_BRANCHES else _opener(kind)(node)


@functools.lru_cache(maxsize=256)
def _opener(kind: type) -> BranchOf:
    if is_tensordict(kind):
        return Entries
    if issubclass(kind, _BRANCHES):
        return lambda node: node
    if dataclasses.is_dataclass(kind) and not any(hasattr(kind, name) for name in _NOT_RECORDS):
        return Fields
    return lambda node: None


def as_sendable(leaf: Any, path: Path) -> Any:
    """Another library's array as NumPy's, an array of objects or text as a list, and any other leaf as it is."""
    try:
        leaf = from_foreign(leaf) if is_foreign(leaf) else leaf
    except Invalid as error:
        raise Invalid(f"{name_of(path)}: {error}") from None
    return leaf.tolist() if isinstance(leaf, np.ndarray) and leaf.dtype.kind in LISTED else leaf


def as_batch(branch: Any) -> Any:
    """A branch in which text has the leading axes that arrays have. Only a TensorDict's lacks them otherwise."""
    return Entries(branch.owner, batch=True) if type(branch) is Entries else branch


def can_set(branch: Any) -> bool:
    """Whether a child of this branch may be replaced."""
    return not branch.is_frozen if isinstance(branch, Fields) else isinstance(branch, MutableMapping | MutableSequence)


def outline(node: Any) -> KeysView[Any] | int | None:
    """What two branches must share to be zipped: a mapping's keys, or a sequence's length. A leaf has None."""
    branch = as_branch(node)
    if branch is None:
        return None
    return len(branch) if isinstance(branch, _SEQUENCES) else branch.keys()


def _children(branch: Any, depth: int) -> Iterable[tuple[Any, Any]]:
    if depth >= DEEPEST:
        raise LimitExceeded("the tree holds itself, or is nested deeper than any tree_depth limit")
    return enumerate(branch) if isinstance(branch, _SEQUENCES) else branch.items()


def walk(tree: Any, branch_of: BranchOf = as_branch, path: Path = (), holder: Any = None) -> list[Slot]:
    """A slot for each leaf, in the tree's own order."""
    branch = branch_of(tree)
    if branch is None:
        return [(path, tree, holder)]
    found, arrays = [], array_types()
    for key, child in _children(branch, len(path)):
        if type(child) in arrays:  # A model has hundreds of arrays, so they are spared a call each.
            found.append(((*path, key), child, branch))
        else:
            found += walk(child, branch_of, (*path, key), branch)
    return found


def flatten(tree: Any, branch_of: BranchOf = as_branch) -> dict[Path, Any]:
    """The leaves, by their paths."""
    return {path: leaf for path, leaf, _ in walk(tree, branch_of)}


def nodes_of(tree: Any, branch_of: BranchOf = as_branch, path: Path = ()) -> dict[Path, tuple[Any, Any]]:
    """Every node by its path, with the branch that holds its children. A leaf has None for that."""
    branch = branch_of(tree)
    found = {path: (tree, branch)}
    for key, child in () if branch is None else _children(branch, len(path)):
        found |= nodes_of(child, branch_of, (*path, key))
    return found


def named_tuples_in(tree: Any) -> dict[Path, tuple[str, ...]]:
    """The fields of each, by its path."""
    return {path: fields_of(node) for path, (node, _) in nodes_of(tree).items() if is_named_tuple(node)}


def require_order(known: dict[Path, tuple[str, ...]], tree: Any) -> None:
    """Tuples are matched by position, so this refuses one that has the `known` fields in another order."""
    for path, fields in known.items():
        node = tree
        with contextlib.suppress(LookupError, TypeError):  # The caller will find that the paths differ.
            for key in path:
                node = as_branch(node)[key]
            if is_named_tuple(node) and (own := fields_of(node)) != fields and set(own) == set(fields):
                raise Invalid(
                    f"{name_of(path)} has the fields {quote(own)}, which must be in the order {quote(fields)}"
                )


def find_arrays(tree: Any, also: Callable[[Any], bool], depth: int = 0) -> list[Any]:
    """The arrays, and the nodes that `also` picks. This builds no paths, and so is many times faster than `walk`."""
    if also(tree) or is_array(tree):
        return [tree]
    branch = as_branch(tree)
    if branch is None:
        return []
    nodes = branch if isinstance(branch, _SEQUENCES) else branch.values()
    if array_types().issuperset(map(type, nodes)):
        return list(nodes)
    return [found for _, child in _children(branch, depth) for found in find_arrays(child, also, depth + 1)]


def map_leaves(
    function: Callable[[Path, Any], Any],
    tree: Any,
    branch_of: BranchOf = as_branch,
    keep_types: bool = False,
    path: Path = (),
) -> Any:
    """A new tree of `function(path, leaf)`, in dicts, lists, tuples and named tuples.

    With `keep_types`, records and subclasses keep their types too. Any other mapping that is not a dict is then a leaf,
    since there is no known way to copy one.
    """
    branch = branch_of(tree)
    if branch is None or (keep_types and not isinstance(branch, dict | list | tuple | Fields | Entries)):
        return function(path, tree)
    mapped = {}
    for key, child in _children(branch, len(path)):
        mapped[key] = map_leaves(function, child, branch_of, keep_types, (*path, key))
    return _same_type(branch, mapped) if keep_types else _plain(branch, mapped)


def _plain(branch: Any, children: dict[Any, Any]) -> Any:
    if type(branch) is dict or not isinstance(branch, _SEQUENCES):
        return children
    if is_named_tuple(branch):
        return _same_type(branch, children)
    return list(children.values()) if isinstance(branch, list) else tuple(children.values())


def _same_type(branch: Any, children: dict[Any, Any]) -> Any:
    if isinstance(branch, _SEQUENCES):
        return getattr(branch, "_make", type(branch))(list(children.values()))
    if isinstance(branch, Entries):
        made = sys.modules["tensordict"].TensorDict(children, batch_size=branch.owner.batch_size)
        return getattr(branch.owner, "from_tensordict", lambda plain: plain)(made)
    made = copy.copy(branch.owner if isinstance(branch, Fields) else branch)
    holder = as_branch(made)
    for key, child in children.items():
        holder[key] = child
    return made


def find_columns(
    tree: Any, is_column: Callable[[Path, Any], bool], found: dict[Path, Any], batch: bool, path: Path = ()
) -> Any:
    """Adds the leaves to `found`, and with them each list or plain tuple that `is_column` picks.

    It returns the tree as `map_leaves` would, with an empty array in the place of each such list.
    """
    branch = as_branch(tree)
    if branch is None:
        found[path] = tree
        return tree
    if type(branch) is not dict:
        if isinstance(branch, _SEQUENCES) and not is_named_tuple(branch) and is_column(path, branch):
            found[path] = tree
            return _COLUMN
        branch = as_batch(branch) if batch else branch
    children = {}
    for key, child in _children(branch, len(path)):
        if type(child) is np.ndarray:
            found[(*path, key)] = children[key] = child
        else:
            children[key] = find_columns(child, is_column, found, batch, (*path, key))
    return _plain(branch, children)


def zip_leaves(trees: Sequence[Any], path: Path = ()) -> Iterator[tuple[Path, Sequence[Any]]]:
    """Each path, and what every tree holds there. Where their outlines differ, branches are yielded whole."""
    first = outline(trees[0])
    if first is None or any(outline(tree) != first for tree in trees):
        yield path, trees
        return
    branches = [as_branch(tree) for tree in trees]
    for key, _ in _children(branches[0], len(path)):
        yield from zip_leaves([branch[key] for branch in branches], (*path, key))


def to_tagged(
    node: Any, number: Callable[[Path, Any], int], limits: Limits, arrays: set[type], named: list[Any], path: Path = ()
) -> Any:
    """The tagged form (`tagged.py`) of a tree. `number` gives each leaf that is no small scalar its index.

    `named` gains each named tuple, with its path.
    """
    if type(node) in arrays or isinstance(node, np.generic):
        if type(node) is not np.ndarray or node.dtype.kind not in LISTED:
            return "leaf", number(path, node)
    elif node is None or isinstance(node, (bool, float)):
        return node
    elif isinstance(node, int):
        return node if -(1 << 63) <= node < 1 << 64 else ("int", hex(node))
    elif isinstance(node, (str, bytes)) and len(node) <= _INLINE_TEXT and node.isascii():
        return node
    branch = as_branch(node)
    if branch is None:
        plain = as_sendable(node, path)
        return ("leaf", number(path, node)) if plain is node else to_tagged(plain, number, limits, arrays, named, path)
    limits.check("tree_depth", len(path) + 1, "levels in one tree")
    children = _children(branch, len(path))
    if isinstance(branch, _SEQUENCES):
        tagged = [to_tagged(child, number, limits, arrays, named, (*path, index)) for index, child in children]
        if is_named_tuple(branch):
            named.append((path, branch))
        return ("list" if isinstance(branch, list) else "tuple", *tagged)
    return {_key(key, path): to_tagged(child, number, limits, arrays, named, (*path, key)) for key, child in children}


def _key(key: Any, path: Path) -> str | int:
    if isinstance(key, str):
        return key
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and abs(int(key)) < 1 << 63:
        return int(key)
    raise Invalid(f"{name_of(path)} has the key {quote(key)}; keys must be strings or integers")


def sign(node: Any, signature: list[Any], arrays: list[Any], numbers: list[Any]) -> None:
    """Adds a tree's arrays and Python numbers to their lists, and all else that tells trees apart to `signature`.

    This is the quick walk, for small trees that come again and again. It raises `Invalid` at any other.
    """
    kind = type(node)
    if kind is np.ndarray:
        signature += node.dtype, node.shape
        arrays.append(node)
    elif kind in NUMBERS:
        signature.append(kind)
        numbers.append(node)
    elif (branch := node if kind is dict else as_branch(node)) is not None:
        if len(signature) + len(branch) > _LONGEST_SIGNATURE:
            raise Invalid("the tree is not small")
        is_sequence = kind is not dict and isinstance(branch, _SEQUENCES)
        if not (is_sequence or KEYS.issuperset(map(type, branch))):  # True and 1.0 would each pass for the key 1.
            raise Invalid("the tree has a key that is not quick to read")
        signature += (kind, len(branch)) if is_sequence else (dict, tuple(branch.keys()))
        for child in branch if is_sequence else branch.values():
            if type(child) is np.ndarray:  # Arrays are spared a call each.
                signature += child.dtype, child.shape
                arrays.append(child)
            else:
                sign(child, signature, arrays, numbers)
    elif node is None or (kind in (str, bytes) and len(node) <= _INLINE_TEXT and node.isascii()):
        signature += kind, node
    elif (is_array(node) and getattr(node, "is_cpu", True)) or isinstance(node, np.number | np.bool_):
        leaf_kind, dtype, array = dissect(node)
        signature += leaf_kind, dtype, array.shape
        arrays.append(array)
    else:
        raise Invalid("the tree has a leaf that is not quick to read")
