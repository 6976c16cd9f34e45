"""Trees to values and back. `Flat` only looks at the caller's memory; its snapshot is the one copy."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker._limits import Limits
from tensorbroker.wire import casting, header, leaves
from tensorbroker.wire.dtypes import STORAGE, Array
from tensorbroker.wire.layout import Layout, Leaf, parse
from tensorbroker.wire.tree import Path, name_of, outline, renumber, to_tagged, walk, zip_leaves
from tensorbroker.wire.value import Value, flat_bytes, snapshot

Revive = Callable[[Leaf, Array], Any]


class Flat:
    """A tree taken apart into its layout and views of its leaves.

    With `tie`, aliases share one leaf. With `cast`, arrays of wider floats take that dtype.
    """

    def __init__(self, tree: Any, limits: Limits, *, tie: bool = False, cast: str | None = None) -> None:
        self._cast = cast
        self._entries: list[tuple[Any, ...]] = []
        self._arrays: list[Any] = []
        self._seen: dict[Hashable, int] | None = {} if tie else None
        self.data = header.dumps((to_tagged(tree, self._add, limits, leaves.array_types()), self._entries))
        self.layout = parse(self.data, limits)
        self.arrays: list[Array] = [self._arrays[index] for index in self.layout.order]

    def snapshot(self) -> Value:
        return Value(self.data, self.layout.size, snapshot(self.arrays))

    def _add(self, path: Path, leaf: Any) -> int:
        index = len(self._arrays)
        if self._seen is not None and type(leaf) is not np.ndarray and (identity := _identity(leaf)):
            if identity in self._seen:
                return self._seen[identity]
            self._seen[identity] = index
        kind, dtype, array = dissect_at(leaf, path)
        if self._cast and kind in ("numpy", "torch") and casting.narrows(dtype, self._cast):
            self._entries.append((kind, self._cast, array.shape, "cast"))
            self._arrays.append(casting.Narrowed(array, self._cast))
        else:
            self._entries.append((kind, dtype, array.shape))
            self._arrays.append(array)
        return index


def dissect_at(leaf: Any, path: Path) -> tuple[str, str, Array]:
    try:
        return leaves.dissect(leaf)
    except Invalid as error:
        raise Invalid(f"{name_of(path)}: {error}") from None


def _identity(leaf: Any) -> Hashable | None:
    """What two tensors have in common if they are the same memory, read the same way."""
    if leaves.is_tensor(leaf) and str(leaf.layout) == "torch.strided" and leaf.numel():
        return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride(), leaf.is_conj(), leaf.is_neg()
    return None


def as_sent(leaf: Leaf, array: Array) -> Any:
    return as_numpy(leaf, array) if leaf.kind == "numpy" else leaves.revive(leaf.kind, leaf.dtype, array)


def as_numpy(leaf: Leaf, array: Array) -> Any:
    if leaf.cast and leaf.dtype == casting.BFLOAT16:  # NumPy lacks bfloat16, and the sender had a wider dtype.
        return casting.widened(array)
    return leaves.revive(leaf.kind, leaf.dtype, array, numpy=True)


def arrays_of(value: Value, layout: Layout) -> list[Array]:
    """Each leaf's data, sharing the value's memory where it can."""
    return [
        value.array(offset, STORAGE[leaf.dtype], leaf.shape, leaf.nbytes)
        for leaf, offset in zip(layout.leaves, layout.offsets, strict=True)
    ]


def decode(value: Value, limits: Limits, revive: Revive = as_sent) -> Any:
    """The tree of a value. It shares the value's memory, so decode a value for one owner only."""
    layout = parse(value.layout, limits)
    return layout.build(list(map(revive, layout.leaves, arrays_of(value, layout))))


def copied(value: Value) -> Value:
    """The same value in fresh memory."""
    out = np.empty(value.size, np.uint8)
    value.copy_to(0, out)
    return Value(value.layout, value.size, [out])


def select(value: Value, keys: Collection[str], limits: Limits) -> Value:
    """Some top-level keys of a value, as a value that shares its memory.

    The other keys stay, holding None, so that a subscriber who asked for a wrong key can name the right ones.
    """
    layout = parse(value.layout, limits)
    if not isinstance(layout.tree, dict) or layout.tree.keys() <= set(keys):
        return value
    numbers: dict[int, int] = {}
    tree = {key: renumber(node, numbers) if key in keys else None for key, node in layout.tree.items()}
    kept = list(numbers)
    data = header.dumps((tree, [layout.leaves[index].entry for index in kept]))
    chosen = parse(data, limits)
    starts = ((layout.offsets[kept[index]], chosen.leaves[index].nbytes) for index in chosen.order)
    return Value(data, chosen.size, [piece for start, size in starts for piece in value.pieces(start, start + size)])


def same(first: Any, second: Any) -> bool:
    """Whether two trees are equal: arrays and tensors in dtype, shape and bits, everything else by `==`."""
    walk(second)  # This refuses a tree that holds itself, which would otherwise just differ.
    return all(_same_leaf(*pair) for _, pair in zip_leaves([first, second]))


def _same_leaf(first: Any, second: Any) -> bool:
    if outline(first) != outline(second):
        return False
    are_arrays = leaves.is_array(first), leaves.is_array(second)
    if not all(are_arrays):
        # NaN must equal itself, or a compare-and-set loop on it would never end.
        return not any(are_arrays) and bool(first == second or (first != first and second != second))
    (_, dtype, one), (_, other_dtype, other) = leaves.dissect(first), leaves.dissect(second)
    return (dtype, one.shape) == (other_dtype, other.shape) and np.array_equal(flat_bytes(one), flat_bytes(other))
