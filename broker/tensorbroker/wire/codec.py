"""Trees to values and back. `Flat` only looks at the caller's memory; its snapshot is the one copy."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker._limits import Limits
from tensorbroker.wire import casting, deferred, header, leaves, records, refusals
from tensorbroker.wire.casting import narrows
from tensorbroker.wire.dtypes import EXOTIC, NAMES, STORAGE, Array
from tensorbroker.wire.layout import Layout, Leaf, parse
from tensorbroker.wire.selection import select as select
from tensorbroker.wire.tree import Path, as_sendable, dotted, map_leaves, name_of, outline, to_tagged, zip_leaves
from tensorbroker.wire.value import Value, flat_bytes, snapshot

Revive = Callable[[Leaf, Array], Any]


class Flat:
    """A tree taken apart into its layout and views of its leaves.

    With `tie`, aliases share one leaf. With `cast`, arrays of wider floats take that dtype. A leaf that is cast, or
    is on a device, is `Deferred`: nothing reads it before the snapshot. Unless it is `named`, the value leaves out the
    `names` of its named tuples.
    """

    def __init__(
        self, tree: Any, limits: Limits, *, tie: bool = False, cast: str | None = None, named: bool = True
    ) -> None:
        self._cast = cast
        self._entries: list[tuple[Any, ...]] = []
        self._arrays: list[Any] = []
        self._seen: dict[Hashable, tuple[int, Any]] | None = {} if tie else None
        self._plain_types = leaves.array_types()
        tuples: list[tuple[Path, Any]] = []
        tagged = to_tagged(tree, self._add, limits, self._plain_types, tuples)
        self.names = records.pack_names(tuples) if tuples else None
        if self.names and named:
            self._entries.append(("bytes", "|u1", (len(self.names),), "cast"))
            self._arrays.append(np.frombuffer(self.names, np.uint8))
        self.data = header.dumps((tagged, self._entries))
        self.layout = parse(self.data, limits)
        self.arrays: list[Array] = [self._arrays[index] for index in self.layout.order]

    def snapshot(self) -> Value:
        return Value(self.data, self.layout.size, snapshot(self.arrays))

    def _add(self, path: Path, leaf: Any) -> int:
        index, remote = len(self._arrays), None
        if type(leaf) is np.ndarray:
            # A model has hundreds of plain arrays, so they are spared the calls below.
            if not self._cast and (name := NAMES.get(leaf.dtype)):
                self._entries.append(("numpy", name, leaf.shape))
                self._arrays.append(leaf)
                return index
        else:
            if self._seen is not None and leaves.is_tensor(leaf):
                # The tensor is kept, or one that is made later could take its address.
                first, _ = self._seen.setdefault(_identity(leaf, self._plain_types), (index, leaf))
                if first != index:
                    return first
                leaf = leaf.clone() if leaves.may_grow(leaf) else leaf
            remote = deferred.device_dtype(leaf)
        array: Any
        kind, dtype, array = ("torch", remote, None) if remote else dissect_at(leaf, path)
        narrower = self._cast if self._cast and kind in ("numpy", "torch") and narrows(dtype, self._cast) else None
        if remote:
            array = deferred.OnDevice(leaf, narrower or dtype, name_of(path))
        elif narrower:
            array = casting.Narrowed(array, narrower)
        self._entries.append((kind, narrower, array.shape, "cast") if narrower else (kind, dtype, array.shape))
        self._arrays.append(array)
        return index


def dissect_at(leaf: Any, path: Path) -> tuple[str, str, Array]:
    try:
        return leaves.dissect(leaf)
    except Invalid as error:
        is_quantized = refusals.is_packed(dotted(path))
        cause = f"a quantized module cannot be sent; {refusals.QUANTIZED}" if is_quantized else error
        raise Invalid(f"{name_of(path)}: {cause}") from None


def _identity(tensor: Any, plain_types: set[type]) -> Hashable:
    """What two tensors have in common if they are the same memory, read the same way.

    A null pointer says nothing, and nor does that of a subclass, so such a tensor is tied only to itself.
    """
    plain = type(tensor) in plain_types and not tensor.is_nested and not tensor.is_quantized
    if not plain or (address := leaves.address(tensor)) is None:
        return id(tensor)
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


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
    if len(value.frames) == 1 and type(data := value.frames[0]) is bytearray:  # This is aligned for any dtype.
        return decode_whole(data, layout, revive)
    return layout.build(list(map(revive, layout.leaves, arrays_of(value, layout))))


def decode_whole(data: bytearray, layout: Layout, revive: Revive) -> Any:
    if (plain := layout.plain_array) is not None and (revive is as_sent or revive is as_numpy):
        return np.ndarray(plain[0], plain[1], data)
    found = []
    for leaf, offset in zip(layout.leaves, layout.offsets, strict=False):
        array: Array = np.ndarray(leaf.shape, STORAGE[leaf.dtype], data, offset)
        is_plain = leaf.kind == "numpy" and leaf.dtype not in EXOTIC and revive in (as_sent, as_numpy)
        found.append(array if is_plain else revive(leaf, array))
    return layout.build(found)


def copied(value: Value) -> Value:
    """The same value in fresh memory."""
    out = np.empty(value.size, np.uint8)
    value.copy_to(0, out)
    return Value(value.layout, value.size, [out])


def same(first: Any, second: Any) -> bool:
    """Whether two trees are equal: arrays and tensors in dtype, shape and bits, everything else by `==`."""
    second = map_leaves(lambda path, leaf: as_sendable(leaf, path), second)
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
