"""A table's fields whose size varies: strings, bytes, and arrays whose first dimension differs from item to item.

Users give and get such a field as lists, nested once for each leading axis. In between it is a column like any other:
an array of objects, each of which is one item's bytes.
"""

import math
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded, a_type
from tensorbroker.wire import leaves, numbers
from tensorbroker.wire.codec import Revive, dissect_at
from tensorbroker.wire.dtypes import STORAGE, Array, describe
from tensorbroker.wire.layout import Leaf
from tensorbroker.wire.tree import Path, as_sendable, name_of

LONGEST = 64 << 20  # One item holds at most so many bytes of one such field.


def is_sound(field: Leaf) -> bool:
    """Whether the size of a value tells its shape."""
    if field.kind in ("str", "bytes"):
        return (field.dtype, field.shape) == ("|u1", (0,))
    return field.kind in ("numpy", "torch") and field.shape[:1] == (0,) and unit_of(field) > 0


def unit_of(field: Leaf) -> int:
    """The size of every value of the field is a multiple of this."""
    return math.prod(field.shape[1:]) * STORAGE[field.dtype].itemsize


def text_kind(node: Any, axes: int) -> str | None:
    """Returns "str" or "bytes" if that is what lies below so many leading axes of a node."""
    if isinstance(node, np.ndarray):
        if node.ndim != axes or node.dtype.kind not in "USTO":
            return None
        return text_kind(node.flat[0], 0) if node.size else "bytes" if node.dtype.kind == "S" else "str"
    if axes:
        return text_kind(node[0], axes - 1) if isinstance(node, list | tuple) and node else None
    return "str" if isinstance(node, str) else "bytes" if isinstance(node, bytes | bytearray) else None


def infer(node: Any, axes: int, path: Path) -> Leaf:
    """The field that a node stands for. An empty array says little of its kind, so any other is preferred."""
    if kind := text_kind(node, axes):
        return Leaf(kind, "|u1", (0,), 0, ragged=True)
    typed = [value for value in _values(node, axes, path)[1] if not isinstance(value, list | tuple) or value]
    if not (found := [_dissect(value, path) for value in typed]):
        raise Invalid(
            f"{name_of(path)} is ragged, and an empty list has no dtype to fix it with; pass an array, or like="
        )
    kind, dtype, (array, *_) = numbers.unify([each for each in found if each[2].size] or found)
    field = Leaf(kind, dtype, (0, *array.shape[1:]), 0, ragged=True)
    if not is_sound(field):
        raise Invalid(
            f"{name_of(path)} is ragged, so only its first dimension may be 0, but it has shape {array.shape}"
        )
    return field


def pack(node: Any, axes: int, path: Path, field: Leaf) -> Array:
    """A copy of each value's bytes, in an array with the node's leading axes."""
    shape, values = _values(node, axes, path)
    column = np.empty(len(values), object)
    column[:] = packed = [_bytes_of(value, path, field) for value in values]
    if (longest := max(map(len, packed), default=0)) > LONGEST:
        raise LimitExceeded(f"an item's {name_of(path)} takes {longest:,} bytes, and the most is {LONGEST:,}")
    return column.reshape(shape)


def unpack(column: Array, field: Leaf, revive: Revive) -> Any:
    """The mirror of `pack`."""
    if column.ndim > 1:
        return [unpack(row, field, revive) for row in column]
    if field.kind == "str":
        return [data.decode(errors="surrogatepass") for data in column]
    if field.kind == "bytes":
        return list(column)
    dtype, rest, unit = STORAGE[field.dtype], field.shape[1:], unit_of(field)
    return [revive(field, np.ndarray((len(data) // unit, *rest), dtype, bytearray(data))) for data in column]


def _values(node: Any, axes: int, path: Path) -> tuple[tuple[int, ...], list[Any]]:
    """The lengths of a node's leading axes, and what lies below them."""
    shape, values = list[int](), [node]
    for _ in range(axes):
        values = [as_sendable(value, path) if leaves.is_foreign(value) else value for value in values]
        for value in values:
            if leaves.is_tensor(value) and not leaves.is_dense(value):
                dissect_at(value, path)
            if not isinstance(value, list | tuple) and not (leaves.is_array(value) and value.ndim):
                raise Invalid(f"{name_of(path)} must be a list with an entry for each item, not {a_type(value)}")
        lengths = set(map(len, values)) or {0}
        if len(lengths) > 1:
            raise Invalid(f"{name_of(path)} has lists of {min(lengths):,} and of {max(lengths):,} items")
        shape += lengths
        values = [child for value in values for child in value]
    return tuple(shape), values


def _bytes_of(value: Any, path: Path, field: Leaf) -> bytes:
    if field.kind in ("str", "bytes"):
        value = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
        if field.kind == "str" and isinstance(value, str):
            return value.encode(errors="surrogatepass")
        if field.kind == "bytes" and isinstance(value, bytes | bytearray):
            return bytes(value)
        raise Invalid(f"{name_of(path)} holds {a_type(value)}, but the table holds {field}")
    _, dtype, array = _dissect(value, path)
    if not len(array):
        return b""
    if array.shape[1:] != field.shape[1:]:
        raise Invalid(f"{name_of(path)} holds an array of {describe(dtype)} {array.shape}, but the table holds {field}")
    return numbers.fit_field(array, dtype, field.dtype, path).tobytes()


def _dissect(value: Any, path: Path) -> numbers.Numbers:
    try:
        found = numbers.dissect(value) if not isinstance(value, str | bytes | None) else None
    except Invalid as error:
        raise Invalid(f"{name_of(path)} holds {a_type(value)} that is no array: {error}") from None
    if found is None or not found[2].ndim:
        raise Invalid(f"{name_of(path)} is ragged, so each item needs an array with a first axis, not {a_type(value)}")
    return found
