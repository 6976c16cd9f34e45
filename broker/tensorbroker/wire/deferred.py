"""Leaves whose data is read only when there is a place for it, so that a snapshot is the one copy on the host."""

import abc
import math
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.wire import leaves
from tensorbroker.wire.dtypes import STORAGE, Array, wire_name
from tensorbroker.wire.refusals import unsendable

_BLOCK = 1 << 24  # A device casts or packs about this many elements at a time, which bounds its temporaries.


class Deferred(abc.ABC):
    """Stands for an array. It has a shape and a dtype, and gives its data when asked."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype = shape, STORAGE[dtype]
        self.nbytes = math.prod(shape) * self.dtype.itemsize

    @abc.abstractmethod
    def copy_to(self, out: Array) -> None:
        """Fills a contiguous array of this shape and dtype."""

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        out = np.empty(self.shape, self.dtype)
        self.copy_to(out)
        return out


def copy(source: Array | Deferred, out: Array) -> None:
    if isinstance(source, np.ndarray):
        np.copyto(out, source)
    else:
        source.copy_to(out)


def device_dtype(leaf: Any) -> str | None:
    """The wire name of the dtype of a dense tensor that is not on the CPU. Any other leaf has None."""
    if not leaves.is_tensor(leaf) or leaf.is_cpu or not leaves.is_dense(leaf):
        return None
    return wire_name(leaves.dtype_name(leaf.dtype))


class OnDevice(Deferred):
    """A tensor on a device, to be read as the wire dtype `dtype`. Any cast is done there. `name` is for errors."""

    def __init__(self, tensor: Any, dtype: str, name: str) -> None:
        super().__init__(tuple(tensor.shape), dtype)
        self.tensor, self._wire_dtype, self._name = tensor, dtype, name

    def standing_for(self, tensor: Any) -> "OnDevice":
        """The same leaf, read from another tensor of its shape."""
        return OnDevice(tensor, self._wire_dtype, self._name)

    def copy_to(self, out: Array) -> None:
        if not out.size:
            return
        host = leaves.to_tensor(self._wire_dtype, out)
        try:
            tensor = self.tensor.detach()
            if leaves.lacks_memory(tensor):
                raise unsendable(tensor)
            if leaves.address(tensor) is None:
                # A lazy device cannot copy into given memory, so it costs a copy of one tensor at a time.
                np.copyto(out, leaves.dissect(tensor.to(host.dtype))[2])
            elif out.size <= _BLOCK or (tensor.dtype == host.dtype and tensor.is_contiguous()):
                host.copy_(tensor.to(host.dtype))  # Left to `copy_`, the cast would go through a copy on the host.
            else:
                rows = max(_BLOCK * len(out) // out.size, 1)
                for start in range(0, len(out), rows):
                    host[start : start + rows].copy_(tensor[start : start + rows].to(host.dtype))
        except Invalid as error:
            raise Invalid(f"{self._name}: {error}") from None
        except (TypeError, RuntimeError) as error:
            raise Invalid(f"{self._name}: {unsendable(self.tensor, error)}") from None
