"""Where one array of some weights is written. Making a destination proves that it can be filled, and writes nothing.

Host memory is written through NumPy, since torch's own copy starts OpenMP, which hangs in a forked child.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type
from tensorbroker.wire import CHUNK, Array, Leaf, Value, casting, flat_bytes, leaves
from tensorbroker.wire.dtypes import EXOTIC, STORAGE, describe
from tensorbroker.wire.refusals import first_line


class Stored:
    """A leaf of the weights: where it lies in the value, and for an array its dtype and shape.

    One that had to be converted lies in a value of its `own`.
    """

    __slots__ = ("form", "leaf", "own", "part", "plain")

    def __init__(self, leaf: Leaf, offset: int, own: Value | None = None) -> None:
        self.own = own
        self.leaf, self.part = leaf, (offset, STORAGE[leaf.dtype], leaf.shape, leaf.nbytes)
        self.form = (describe(leaf.dtype), leaf.shape) if leaf.kind in ("numpy", "torch") else None
        # This is the dtype and shape of a NumPy array that takes the leaf as it is.
        self.plain = (self.part[1], leaf.shape) if self.form and leaf.nbytes and leaf.dtype not in EXOTIC else None

    @classmethod
    def of(cls, dtype: str, array: Array) -> "Stored":
        return cls(Leaf("numpy", dtype, array.shape, array.nbytes), 0, Value(b"", array.nbytes, [flat_bytes(array)]))

    def array(self, value: Value) -> Array:
        return (self.own or value).array(*self.part)


Destination = tuple[Any, Stored, str, Array | None]
"""An array or tensor of the target, its source, and the wire dtype and NumPy view of its memory.

One with no such view is filled by torch.
"""


def plain_destination(target: Any, source: Stored) -> Destination | None:
    """A shortcut for nearly every leaf: an array or a tensor of no subclass, on the host and of the source's form."""
    if type(target) is np.ndarray:
        fits = (target.dtype, target.shape) == source.plain and target.flags.writeable
        return (target, source, source.leaf.dtype, target) if fits else None
    if not (source.plain and target.is_cpu):
        return None
    try:
        # A tensor that NumPy has seen can no longer be resized by its module.
        if (shape := source.plain[1]) != target.shape or (shape == (1,) and leaves.may_grow(target)):
            return None
        array = target.detach().numpy()
        fits = (
            array.dtype == source.plain[0] and target.data_ptr() != target.storage_offset() * array.itemsize
        )  # Its pointer is not null.
    except (TypeError, RuntimeError):
        return None
    return (target, source, source.leaf.dtype, array) if fits else None


def destination(target: Any, source: Stored, value: Value) -> Destination:
    """For a dense target of the source's shape. The message of an `Invalid` follows the leaf's name."""
    if isinstance(target, np.ndarray):
        if not target.flags.writeable:
            raise Invalid("is read-only in the target")
    elif not source.leaf.nbytes:
        return target, source, "", None
    elif leaves.lacks_memory(target):
        raise Invalid(f"is a tensor on {target.device} with no memory in the target")
    elif is_wrapper(target):
        _try_a_copy(target, source, value)
        return target, source, "", None
    elif not target.is_cpu or target.is_conj() or target.is_neg() or leaves.may_grow(target):
        if _is_expanded(target):
            raise Invalid("is expanded in the target, so that its elements share memory")
        return target, source, "", None
    try:
        _, dtype, array = leaves.dissect(target)
    except Invalid as error:
        raise Invalid(f"cannot be filled in the target: {error}") from None
    return target, source, dtype, array


def _is_expanded(tensor: Any) -> bool:
    """Torch refuses to copy into such a tensor."""
    return any(side > 1 and not stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a subclass that keeps its data elsewhere, or hands out copies of it."""
    if type(tensor) in leaves.array_types():
        return False
    if (address := leaves.address(tensor)) is None:
        return True
    try:
        return bool(tensor.is_cpu) and leaves.dissect(tensor)[2].ctypes.data != address
    except Invalid:
        return True


def _try_a_copy(target: Any, source: Stored, value: Value) -> None:
    """Only a wrapper knows what it does with `copy_`, so a clone is filled first, and read back."""
    torch = sys.modules["torch"]
    try:
        with torch.no_grad():
            sent = leaves.to_tensor(source.leaf.dtype, source.array(value)).to(target.device, target.dtype)
            trial = target.clone()
            trial.copy_(sent)
            kept = type(trial) is type(target) and bool(((trial == sent) | (sent != sent)).all())
            kept = kept and not _is_expanded(target)
    except Exception as error:  # A subclass may raise anything.
        raise Invalid(f"is {a_type(target)} in the target, which cannot be filled: {first_line(error)}") from None
    if not kept:
        raise Invalid(f"is {a_type(target)} in the target, which does not keep what is copied into it")


def write(destinations: Iterable[Destination], value: Value) -> None:
    torch: Any = sys.modules.get("torch")
    frame = value.frames[0] if len(value.frames) == 1 and len(value.frames[0]) == value.size else None
    for target, source, dtype, array in destinations:
        if array is None:
            if source.leaf.nbytes:
                write_tensor(target, leaves.to_tensor(source.leaf.dtype, source.array(value)))
            continue
        if not isinstance(target, np.ndarray) and not target.is_inference():
            torch.autograd.graph.increment_version(target)
        if frame is not None and dtype == source.leaf.dtype and source.own is None:
            offset, stored, shape, _ = source.part
            array[...] = np.ndarray(shape, stored, frame, offset)
        else:
            write_array(value, source, dtype, array)


def write_tensor(target: Any, source: Any) -> None:
    torch = sys.modules["torch"]
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(source)


def write_array(value: Value, source: Stored, dtype: str, array: Array) -> None:
    value, sent, (offset, stored, _, nbytes) = source.own or value, source.leaf.dtype, source.part
    if dtype == sent and nbytes <= CHUNK:
        array[...] = value.array(*source.part)
    elif not array.flags.c_contiguous:
        casting.convert(value.array(*source.part), sent, array, dtype)
    elif dtype == sent:
        value.copy_to(offset, flat_bytes(array))
    else:
        flat = array.reshape(-1)
        for start in range(0, len(flat), casting.BLOCK):
            out = flat[start : start + casting.BLOCK]
            block = value.array(offset + start * stored.itemsize, stored, out.shape, len(out) * stored.itemsize)
            casting.convert(block, sent, out, dtype)
