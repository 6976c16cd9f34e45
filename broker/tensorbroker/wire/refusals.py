"""Why a leaf cannot be sent, and what to send in its place. Each remedy must work at the first try."""

import sys
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type

QUANTIZED = "publish the model before it is quantized, load it into a float model, and quantize a copy of that"
_UNSAVED = "; keep such a buffer out of a module's state with register_buffer(..., persistent=False)"


def unsendable(leaf: Any, reason: object = None) -> Invalid:
    """`reason` is another library's, for a leaf of which no more is known here."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(leaf, torch.Tensor):
        return Invalid(_of_tensor(leaf, torch, reason))
    if isinstance(leaf, np.ndarray | np.generic):
        return Invalid(_of_array(leaf))
    if reason is not None:
        return Invalid(f"{a_type(leaf)} cannot be made a NumPy array: {first_line(reason)}")
    if torch is not None and isinstance(leaf, torch.nn.Module):
        return Invalid(
            f"{a_type(leaf)} can be published as weights; anywhere else, send its state_dict(), before any quantizing"
        )
    return Invalid(
        f"{a_type(leaf)} cannot be sent, as nothing is pickled; trees are dicts, lists, tuples and dataclasses "
        "of arrays, tensors, numbers, strings, bytes and None"
    )


def is_packed(name: str) -> bool:
    """Whether a key is of the kind under which a quantized module keeps its weights."""
    return "_packed_params" in name or "_all_weight_values" in name


def first_line(error: object) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _of_tensor(tensor: Any, torch: Any, reason: object) -> str:
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return "an uninitialized tensor cannot be sent; run one batch through its lazy module first"
    if tensor.is_quantized:
        return f"a quantized tensor cannot be sent; send its dequantize(), or for a module, {QUANTIZED}"
    if tensor.is_nested:
        return "a nested tensor cannot be sent; send list(tensor.unbind()), which in a table is a ragged= field"
    if tensor.layout is not torch.strided:
        return f"a {str(tensor.layout).removeprefix('torch.')} tensor cannot be sent; send its to_dense(){_UNSAVED}"
    problem = f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device} cannot be sent"
    if reason is None:
        return f"{problem}: it has no memory; give it values on a real device first"
    return f"{problem}: {first_line(reason)}; send a plain tensor of its values"


def _of_array(array: Any) -> str:
    if type(array).__name__ == "MaskedArray":
        return "a masked array would lose its mask; send its data and its mask as two leaves"
    if array.dtype.names:
        return "a structured array cannot be sent; send {name: array[name] for name in array.dtype.names}"
    remedy = "; send its astype('int64')" if array.dtype.kind in "mM" else ""
    return f"the dtype {array.dtype} is not numeric{remedy}"
