"""Many small trees that differ only in their data, as one description and a row of bytes for each.

A form is a layout in which each Python number stands for any number of its type. A row is the bytes of a value with
that layout, and then its numbers, packed in the tree's order. Rows lie end to end, with no alignment.
"""

import copy
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Error, Invalid
from tensorbroker._limits import SHARED, Limits
from tensorbroker.wire import header
from tensorbroker.wire.codec import Flat, Revive
from tensorbroker.wire.dtypes import NAMES, STORAGE, Array
from tensorbroker.wire.layout import Leaf, parse
from tensorbroker.wire.records import classes_in
from tensorbroker.wire.tagged import from_named, from_tagged, lift_scalars, lower_scalars
from tensorbroker.wire.tree import LISTED, NUMBERS, map_leaves, sign
from tensorbroker.wire.value import Frame, Value

_LONGEST = 16 << 10  # A form has at most so many bytes.
_CODES = {bool: "?", int: "q", float: "d"}
_BYTES = np.ndarray.tobytes
_KNOWN = 256  # A process remembers about so many forms.
_MID_SIZED = 16 << 10  # A smaller row crosses a socket faster than it is written into a segment.

Place = tuple[Value, int, int]
"""A segment, and where a row starts and stops in it."""


class Form:
    """It never changes, so any thread may use it."""

    names: Array | None = None  # A writer's own copy of a form has these, to add to each row.

    def __init__(self, data: bytes, limits: Limits) -> None:
        self.data, self.layout = data, parse(data, limits)
        layout, self._scalars = self.layout, list[Any]()
        self._tree = lift_scalars(layout.tree, len(layout.leaves), self._scalars)
        self._holes = [index for index, scalar in enumerate(self._scalars) if type(scalar) in NUMBERS]
        self._numbers = struct.Struct("<" + "".join(_CODES[type(self._scalars[hole])] for hole in self._holes))
        self.stride = layout.size + self._numbers.size
        fixed = all(leaf.kind in ("numpy", "torch", "scalar") for leaf in layout.leaves[: -layout.has_names or None])
        if not fixed or list in map(type, self._scalars) or len(data) > _LONGEST or self.stride >= SHARED:
            raise Invalid("a form must be of a small tree of arrays, numbers and short strings")
        self._entries = [leaf.entry for leaf in layout.leaves]
        self._arrays = [
            (leaf.shape, STORAGE[leaf.dtype], at) for leaf, at in zip(layout.leaves, layout.offsets, strict=True)
        ]
        self._gaps, end = list[tuple[bytes, int]](), 0  # Each leaf's index comes with the padding before it.
        for index in layout.order:
            self._gaps.append((bytes(layout.offsets[index] - end), index))
            end = layout.offsets[index] + layout.leaves[index].nbytes
        # One call packs a short row. It copies twice, and takes the arrays in the tree's order.
        fields = "".join(f"{len(gap)}x{layout.leaves[index].nbytes}s" for gap, index in self._gaps)
        self._row = struct.Struct(f"<{fields}{self._numbers.format[1:]}") if self.stride < _MID_SIZED else None

    def pack(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> bytes:
        if len(arrays) == 1 and not numbers:
            return arrays[0].tobytes()
        if self._row is not None:
            return self._row.pack(*map(_BYTES, arrays), *numbers)
        pieces: list[Any] = []
        for gap, index in self._gaps:
            pieces += gap, np.ascontiguousarray(arrays[index])
        pieces.append(self._numbers.pack(*numbers))
        return b"".join(pieces)

    def pack_into(self, out: Array, start: int, arrays: Sequence[Array], numbers: Sequence[Any]) -> None:
        self._numbers.pack_into(out.data, start + self.layout.size, *numbers)
        for array, offset in zip(arrays, self.layout.offsets, strict=True):
            np.ndarray(array.shape, array.dtype, out, start + offset)[...] = array

    def value(self, row: Frame) -> Value:
        """One row as a value with a layout of its own. It shares the row's memory."""
        size = self.layout.size
        if not self._holes:
            return Value(self.data, size, [row] if size else ())
        layout = header.dumps((lower_scalars(self._tree, len(self._entries), self._scalars_in(row)), self._entries))
        return Value(layout, size, [memoryview(row)[:size]] if size else ())

    def item(self, row: bytearray, revive: Revive) -> Any:
        """The tree of one row. It shares the row's memory."""
        arrays = [np.ndarray(shape, dtype, row, offset) for shape, dtype, offset in self._arrays]
        return self._build([*map(revive, self.layout.leaves, arrays), *self._scalars_in(row)], row)

    def stack(self, runs: Sequence[tuple[Frame, int]], allocate: Callable[..., Array], revive: Revive) -> Any:
        """One tree of all the rows in some runs, each given with its count, with a new first axis on each leaf."""
        total, columns = sum([count for _, count in runs]), list[Any]()
        for leaf, row_type, dtype in self._columns:
            if dtype is None:
                columns.append([leaf] * total)
                continue
            out, start = allocate((total, *leaf.shape), dtype), 0
            for rows, count in runs if leaf.nbytes else ():
                field = np.frombuffer(rows, row_type, count)["field"]
                np.ndarray(count, field.dtype, out, start * leaf.nbytes)[...] = field
                start += count
            columns.append(revive(leaf, out))
        return self._build(columns, runs[0][0])

    def names_agree(self, runs: Sequence[tuple[Frame, int]]) -> bool:
        """Whether all the rows name their tuples alike, as `stack` takes them to."""
        start, size = self.layout.offsets[-1], self.layout.leaves[-1].nbytes
        names = np.concatenate(
            [np.ndarray((count, size), np.uint8, rows, start, (self.stride, 1)) for rows, count in runs]
        )
        return bool((names == names[0]).all())

    def _build(self, leaves: list[Any], row: Frame) -> Any:
        if not self.layout.has_names:
            return from_tagged(self._tree, leaves)
        start = self.layout.offsets[-1]
        return from_named(self._tree, leaves, classes_in(bytes(row[start : start + self.layout.leaves[-1].nbytes])))

    @functools.cached_property
    def _columns(self) -> list[tuple[Any, Any, Any]]:
        """Each leaf as it is stacked, a row's dtype that shows its bytes as one field, and its own dtype.

        A scalar that is the same in all rows has None for both dtypes.
        """

        def column(leaf: Leaf, offset: int) -> tuple[Any, Any, Any]:
            row = {"names": ["field"], "formats": [f"V{leaf.nbytes}"], "offsets": [offset], "itemsize": self.stride}
            kind = "torch" if leaf.kind == "torch" else "numpy"
            return leaf._replace(kind=kind), np.dtype(row), STORAGE[leaf.dtype]  # type: ignore[call-overload]

        columns, offset = list(map(column, self.layout.leaves, self.layout.offsets)), self.layout.size
        if self.layout.has_names:
            columns[-1] = None, None, None
        for scalar in self._scalars:
            if type(scalar) in NUMBERS:
                dtype = np.dtype("<" + _CODES[type(scalar)])
                columns.append(column(Leaf("numpy", NAMES[dtype], (), dtype.itemsize), offset))
                offset += dtype.itemsize
            else:
                columns.append((scalar, None, None))
        return columns

    def _scalars_in(self, row: Frame) -> Sequence[Any]:
        numbers = self._numbers.unpack_from(row, self.layout.size)
        if len(numbers) == len(self._scalars):
            return numbers
        scalars = self._scalars.copy()
        for hole, number in zip(self._holes, numbers, strict=True):
            scalars[hole] = number
        return scalars


@functools.lru_cache(maxsize=_KNOWN)
def form_of(data: bytes, limits: Limits) -> Form:
    return Form(data, limits)


class Forms:
    """The forms of the trees that a writer has sent. Any thread may use it, since each step on the dict is atomic."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Form | bool] = {}  # True stands for a tree seen once, and False for no form.

    def pack(
        self, tree: Any, limits: Limits, place: Callable[[int], Place | None] | None = None
    ) -> tuple[Form | None, Any]:
        """A tree's form, and its row. A mid-sized row is written where `place` says, which is then given in its stead.

        A tree has no form the first time that its like is seen, since those that never repeat would each pay for one.
        """
        signature: list[Any] = []
        arrays: list[Array] = []
        numbers: list[Any] = []
        try:
            sign(tree, signature, arrays, numbers)
            form = self._known.get(key := tuple(signature))
            if type(form) is not Form:
                if len(self._known) > _KNOWN:
                    self._known.clear()
                self._known[key] = form = True if form is None else form and _form_for(tree, arrays, limits)
                if type(form) is not Form:
                    return None, None
            if form.names is not None:
                arrays.append(form.names)
            if form.stride >= _MID_SIZED and place and (where := place(form.stride)):
                form.pack_into(where[0].frames[0], where[1], arrays, numbers)
                return form, where
            return form, form.pack(arrays, numbers)
        except (Invalid, struct.error):  # The tree is large or unusual, or an integer has more than 64 bits.
            return None, None


def _form_for(tree: Any, arrays: list[Array], limits: Limits) -> Form | bool:
    if any(array.dtype.kind in LISTED for array in arrays):
        return False
    try:
        flat = Flat(map_leaves(lambda _, leaf: type(leaf)() if type(leaf) in NUMBERS else leaf, tree), limits)
        form = form_of(flat.data, limits)
    except Error:
        return False
    if flat.names:  # Trees whose names are equally long have one form.
        form = copy.copy(form)
        form.names = np.frombuffer(flat.names, np.uint8)
    return form
