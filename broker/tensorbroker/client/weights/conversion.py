"""Makes a leaf of some weights fit its place in a target, as `load_state_dict` would, but losing no whole number.

The message of an `Invalid` follows the leaf's name.
"""

from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type
from tensorbroker.client.weights.destination import Stored
from tensorbroker.wire import NAMES, Value, casting, codec, leaves, numbers
from tensorbroker.wire.dtypes import EXOTIC, wire_name
from tensorbroker.wire.tree import outline, zip_leaves

UNQUANTIZED = "load into a float model, and quantize a copy of that"
IMMUTABLE = (
    "another library's arrays cannot be filled in place: take latest().data, or load into NumPy copies from np.array"
)


def for_array(target: Any, source: Any, value: Value) -> Stored:
    """The source as something that can be written to an array or a tensor. Floats change width as they are written."""
    if leaves.is_tensor(target):
        _require_dense(target)
    if isinstance(source, int | float) and np.asarray(source).dtype in NAMES:
        source = Stored.of(*numbers.dissect(source)[1:])
    has, shape = leaves.dtype_name(target.dtype), tuple(target.shape)
    is_numeric = type(source) is Stored and source.leaf.kind not in ("bytes", "str")

    def misfit() -> str:
        return f"is {source.leaf if is_numeric else 'not an array'} in the weights, but {has} {shape} in the target"

    to = wire_name(has)
    if not is_numeric or to is None or not (source.leaf.shape == shape or (source.leaf.shape, shape) == ((1,), ())):
        raise Invalid(misfit())
    sent: str = source.leaf.dtype
    if source.leaf.shape == shape and (sent == to or (casting.is_float(sent) and casting.is_float(to))):
        stored: Stored = source
        return stored
    array = source.array(value).reshape(shape)
    if leaves.is_tensor(target) and target.is_floating_point() and (sent in EXOTIC or to in EXOTIC):
        return Stored.of(*leaves.dissect(leaves.to_tensor(sent, array.copy()).to(target.dtype))[1:])
    try:
        return Stored.of(to, numbers.fit(array, sent, to))
    except Invalid as error:
        raise Invalid(f"{misfit()}, and {error}") from None


def _require_dense(tensor: Any) -> None:
    if tensor.is_quantized:
        raise Invalid(f"is quantized in the target; {UNQUANTIZED}")
    if tensor.is_nested or (layout := str(tensor.layout).removeprefix("torch.")) != "strided":
        kind = "nested" if tensor.is_nested else layout
        raise Invalid(f"is a {kind} tensor in the target, which cannot be filled in place; load into a dense one")
    if not leaves.is_dense(tensor):
        raise Invalid("is an uninitialized tensor in the target; pass its lazy module, or run one batch through that")


def for_other(current: Any, source: Any, value: Value) -> Any:
    """What takes the place of a leaf that is no array. A number stays a number, even if a 0-d array was published."""
    if leaves.is_foreign(current):
        raise Invalid(f"is {a_type(current)} in the target, and {IMMUTABLE}")
    if type(source) is not Stored:
        return source
    if not source.form:
        return codec.as_sent(source.leaf, source.array(value).copy())
    if source.leaf.shape or not isinstance(current, int | float | complex | np.number | np.bool_):
        raise Invalid(f"is {source.leaf} in the weights, but {a_type(current)} in the target")
    array = source.array(value)
    array = casting.widened(array) if source.leaf.dtype == casting.BFLOAT16 else array
    number = leaves.revive("scalar", NAMES[array.dtype] if array.dtype.kind == "f" else source.leaf.dtype, array.copy())
    return number if isinstance(current, np.generic) else number.item()


def are_alike(target: Any, source: Any) -> bool:
    """Whether filling a tree would make it equal to a part of the weights, with its empty branches and its dtypes."""
    return all(_is_like(*pair) for _, pair in zip_leaves([target, source]))


def _is_like(target: Any, source: Any) -> bool:
    if outline(target) != outline(source):
        return False
    form = source.form if type(source) is Stored else None
    if form is None or not leaves.is_array(target):
        return form is None and not leaves.is_array(target)
    return bool(source.leaf.cast or leaves.dtype_name(target.dtype) == form[0])
