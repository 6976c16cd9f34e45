"""Finds the arrays of a target that share memory, and would be given different values for it.

Sharing alone is no fault: tied and expanded tensors can hold the weights of a model that is built the same way. So
arrays that may overlap are first filled in scratch memory, laid out as they are, and read back.
"""

import ctypes
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker.client.weights.destination import Destination, Stored, write_array
from tensorbroker.wire import Value, flat_bytes, leaves
from tensorbroker.wire.dtypes import STORAGE, wire_name

_Span = tuple[int, int, int, bool]
"""Where an array's memory starts and ends, its destination's index, and whether its own elements may overlap."""


class _View(NamedTuple):
    """How a source is laid into memory. The strides are in bytes."""

    source: Stored
    dtype: str
    first: int
    strides: tuple[int, ...]


def conflicts(destinations: Sequence[Destination], value: Value) -> list[list[int]]:
    """For each group of arrays that cannot all hold their sources, the indices of its destinations."""
    if plainly_apart(destinations):
        return []
    spaces: defaultdict[Hashable, list[_Span]] = defaultdict(list)
    for index, (target, source, _, array) in enumerate(destinations):
        if array is not None and array.flags.forc and array.size:
            start = _address(target)
            spaces[None].append((start, start + array.nbytes, index, False))
        elif source.leaf.nbytes:
            spaces[None if array is not None else _space(target)].append(_span(destinations[index], index))
    groups = (group for spans in spaces.values() for group in _overlapping(spans))
    return [sorted(span[2] for span in group) for group in groups if not _agree(group, destinations, value)]


def plainly_apart(destinations: Sequence[Destination]) -> bool:
    """A shortcut for nearly every target: contiguous arrays on the host, no two of which meet."""
    arrays = [array for _, _, _, array in destinations if array is not None and array.flags.forc]
    if len(arrays) < len(destinations):
        return False
    if len({id(array) for array in arrays if array.base is None}) == len(arrays):  # Each owns its memory.
        return True
    starts = [_address(destination[0]) for destination in destinations]
    ends = sorted([start + array.nbytes for start, array in zip(starts, arrays, strict=True)])
    return all(map(operator.le, ends, sorted(starts)[1:]))


def _address(target: Any) -> int:
    if not isinstance(target, np.ndarray):
        return int(target.data_ptr())
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(target.data))  # This is faster than NumPy's way.
    except (TypeError, ValueError):  # The array is strided or empty, or has a dtype that NumPy lacks.
        return target.ctypes.data


def _space(tensor: Any) -> Hashable:
    """Addresses on a device compare only within one storage. A tensor with no address can only be itself."""
    address = leaves.address(tensor)
    if address is None or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return tensor.device, address - tensor.storage_offset() * tensor.element_size()


def _view(destination: Destination) -> _View:
    target, source, dtype, array = destination
    if array is not None:
        return _View(source, dtype, _address(target), array.strides)
    size = target.element_size()
    strides = tuple(size * stride for stride in target.stride())
    return _View(source, wire_name(leaves.dtype_name(target.dtype)) or "", size * target.storage_offset(), strides)


def _span(destination: Destination, index: int) -> _Span:
    view = _view(destination)
    start, length, folded = view.first, STORAGE[view.dtype].itemsize, False
    for stride, side in sorted(zip(view.strides, view.source.leaf.shape, strict=True), key=lambda axis: abs(axis[0])):
        folded = folded or (side > 1 and abs(stride) < length)
        start += min(stride, 0) * (side - 1)
        length += abs(stride) * (side - 1)
    return start, start + length, index, folded


def _overlapping(spans: list[_Span]) -> Iterator[list[_Span]]:
    spans.sort()
    first, end = 0, 0
    for index, span in enumerate([*spans, (1 << 65, 0, 0, False)]):
        if span[0] >= end:
            if index - first > 1 or (index > first and spans[first][3]):
                yield spans[first:index]
            first = index
        if span[1] > end:
            end = span[1]


def _agree(group: list[_Span], destinations: Sequence[Destination], value: Value) -> bool:
    views = {_view(destinations[span[2]]) for span in group}
    if len(views) == 1 and not group[0][3]:  # These are tied in the weights, as they are in the target.
        return True
    start = group[0][0]
    scratch = np.empty(max(span[1] for span in group) - start, np.uint8)
    arrays = {}
    for view in views:
        arrays[view] = np.ndarray(
            view.source.leaf.shape, STORAGE[view.dtype], scratch, view.first - start, view.strides
        )
        write_array(value, view.source, view.dtype, arrays[view])
    for view, array in arrays.items():
        wanted = np.empty(array.shape, array.dtype)
        write_array(value, view.source, view.dtype, wanted)
        if not np.array_equal(flat_bytes(array), flat_bytes(wanted)):
            return False
    return True
