"""One leaf of a tree to a NumPy view of its data, and back. Torch is imported only to make a tensor."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.wire.dtypes import EXOTIC, NAMES, STORAGE, Array
from tensorbroker.wire.refusals import unsendable

KINDS = frozenset({"numpy", "torch", "scalar", "complex", "bytes", "str"})
_EAGER_DEVICES = frozenset({"cpu", "cuda", "meta", "mps", "xpu"})  # On a lazy device, a null pointer is no fault.
_DLPACK_CPU = 1


def is_tensor(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.Tensor)


def is_array(thing: object) -> bool:
    return isinstance(thing, np.ndarray) or is_tensor(thing)


def is_foreign(thing: object) -> bool:
    """Whether it is an array of another library, or stands for one."""
    has_protocol = hasattr(thing, "__array__") or hasattr(thing, "__dlpack__") or hasattr(thing, "__array_interface__")
    return has_protocol and not isinstance(thing, np.generic | type) and not is_array(thing)


def from_foreign(thing: Any) -> Array:
    """Its data on the host. A library that will not download by itself, as CuPy will not, may still through DLPack."""
    try:
        if hasattr(thing, "__array__") or not hasattr(thing, "__dlpack__"):
            try:
                return np.asarray(thing)
            except TypeError:
                if not hasattr(thing, "__dlpack__"):
                    raise
        is_on_host = thing.__dlpack_device__()[0] == _DLPACK_CPU
        return np.from_dlpack(thing) if is_on_host else np.from_dlpack(thing, device="cpu")
    except Exception as error:  # Another library may raise anything.
        raise unsendable(thing, error.__context__ or error) from None


def array_types() -> set[type]:
    """The exact types of nearly all arrays, for loops that cannot afford to ask `is_array` of each."""
    torch = sys.modules.get("torch")
    return {np.ndarray, torch.Tensor, torch.nn.Parameter} if torch else {np.ndarray}


def is_dense(tensor: Any) -> bool:
    """Whether a tensor has one shape, and an element in each place."""
    torch = sys.modules["torch"]
    if tensor.is_nested or tensor.layout is not torch.strided:
        return False
    return not isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)


def address(tensor: Any) -> int | None:
    """Where a tensor's first element lies. One on a lazy device, a wrapper or one that was freed has None."""
    try:
        pointer, offset = tensor.data_ptr(), tensor.storage_offset()
        # A view adds its offset even to a null pointer.
        return pointer if pointer and not (offset and pointer == offset * tensor.element_size()) else None
    except (RuntimeError, ValueError):
        return None


def lacks_memory(tensor: Any) -> bool:
    """Whether a tensor should have memory of its own and has none: it is on `meta`, say, or its storage was freed."""
    if address(tensor) is not None or not is_dense(tensor) or not tensor.numel():
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__
    return tensor.device.type in _EAGER_DEVICES and not is_wrapper


def may_grow(tensor: Any) -> bool:
    """Whether it may be a placeholder that its module will resize. Torch forbids that once NumPy has seen it."""
    is_small = type(tensor) is sys.modules["torch"].Tensor and tensor.numel() <= 1 and tensor.ndim
    return bool(is_small and tensor.is_cpu and is_dense(tensor) and not (tensor.is_quantized or lacks_memory(tensor)))


def as_view(leaf: Any) -> Any:
    """An ordinary tensor on the host as NumPy's view of it, and any other leaf as it is. This is the quick way."""
    if type(leaf) is np.ndarray or type(leaf) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return leaf
    try:
        array = leaf.numpy()
    except (TypeError, RuntimeError):
        return leaf
    return leaf if leaf.data_ptr() == leaf.storage_offset() * array.itemsize else array  # Its pointer may be null.


def dissect(leaf: Any) -> tuple[str, str, Array]:
    """A leaf's kind, its dtype's wire name, and its data: a view, perhaps strided, unless it was on a device."""
    if type(leaf) is np.ndarray and (name := NAMES.get(leaf.dtype)):
        return "numpy", name, leaf
    if isinstance(leaf, np.generic) and (name := NAMES.get(leaf.dtype)):
        return "scalar", name, np.asarray(leaf)
    if is_tensor(leaf):
        if (array := as_view(leaf)) is not leaf:
            return "torch", NAMES[array.dtype], array
        return "torch", *_dissect_tensor(leaf)
    if isinstance(leaf, np.ndarray | np.generic) and not isinstance(leaf, str | bytes):
        if type(leaf).__name__ == "MaskedArray":
            raise unsendable(leaf)
        kind, array = "numpy" if isinstance(leaf, np.ndarray) else "scalar", np.asarray(leaf)
        if array.dtype in NAMES:
            return kind, NAMES[array.dtype], array
        if array.dtype.name in EXOTIC:  # These dtypes come from ml_dtypes.
            return kind, array.dtype.name, array.view(STORAGE[array.dtype.name])
        raise unsendable(array)
    if isinstance(leaf, complex):
        return "complex", NAMES[np.dtype(complex)], np.asarray(leaf)
    if isinstance(leaf, bytes | bytearray):
        return "bytes", "|u1", np.frombuffer(leaf, np.uint8)
    if isinstance(leaf, str):
        return "str", "|u1", np.frombuffer(leaf.encode(errors="surrogatepass"), np.uint8)
    if is_foreign(leaf):
        return dissect(from_foreign(leaf))
    raise unsendable(leaf)


@functools.cache
def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def _dissect_tensor(tensor: Any) -> tuple[str, Array]:
    # Given a null pointer, torch would make an array of arbitrary memory, and raise nothing.
    if lacks_memory(tensor) and not tensor._is_zerotensor():
        raise unsendable(tensor)
    try:
        name = dtype_name(tensor.dtype)
        if name in EXOTIC:
            bits = tensor.detach().resolve_conj().resolve_neg().view(getattr(sys.modules["torch"], EXOTIC[name]))
            return name, bits.numpy(force=True)
        array = tensor.numpy(force=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise unsendable(tensor, error) from None
    return NAMES[array.dtype], array


def revive(kind: str, dtype: str, array: Array, numpy: bool = False) -> Any:
    """The mirror of `dissect`. Arrays and tensors share the memory of `array`. `numpy` turns tensors into arrays."""
    if kind == "torch" and not numpy:
        return to_tensor(dtype, array)
    if kind == "bytes":
        return array.tobytes()
    if kind == "str":
        try:
            return array.tobytes().decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            raise Invalid(f"a string leaf is not UTF-8: {error.reason}") from None
    if kind == "complex":
        return array.item()
    if dtype in EXOTIC:
        array = array.view(_require("ml_dtypes", dtype, f"NumPy has no {dtype}: install ml_dtypes, or take tensors"))
    return array[()] if kind == "scalar" else array


def to_tensor(dtype: str, array: Array) -> Any:
    from_numpy = _require("torch", "from_numpy", "this value holds tensors: install torch, or connect with numpy=True")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    try:
        tensor = from_numpy(array)
    except TypeError:
        raise Invalid(f"torch has no dtype for {array.dtype}") from None
    return tensor.view(_require("torch", dtype, f"this torch has no {dtype}")) if dtype in EXOTIC else tensor


def _require(module: str, name: str, problem: str) -> Any:
    try:
        found: ModuleType = sys.modules.get(module) or importlib.import_module(module)
        return getattr(found, name)
    except (ImportError, AttributeError):
        raise Invalid(problem) from None
