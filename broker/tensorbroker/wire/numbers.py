"""Numbers as users have them, in the dtype that is wanted. Floats are rounded, and no other change is allowed."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type, quote
from tensorbroker.wire import casting, leaves
from tensorbroker.wire.casting import BFLOAT16, FLOAT32
from tensorbroker.wire.dtypes import EXOTIC, NAMES, STORAGE, Array, describe
from tensorbroker.wire.tree import Path, name_of

Numbers = tuple[str, str, Array]
"""A kind of leaf, a dtype's wire name, and the data. Python's numbers have no dtype, and are of the kind "python"."""

_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_SCALARS: tuple[Any, ...] = bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64
_NUMPY_NUMBERS, _PYTHON_NUMBERS = (np.number, np.bool_), (int, float, complex)
_DEEPEST = 32


def dissect(given: Any, depth: int = 0) -> Numbers:
    """A number, an array of any library, or nested lists of either, as one array."""
    if isinstance(given, _NUMPY_NUMBERS) or leaves.is_tensor(given):
        return leaves.dissect(given)
    if isinstance(given, _PYTHON_NUMBERS):
        if (array := np.asarray(given)).dtype not in NAMES:
            raise Invalid(f"{quote(given)} does not fit 64 bits")
        return "python", NAMES[array.dtype], array
    if leaves.is_foreign(given):
        given = leaves.from_foreign(given)
    if isinstance(given, str | bytes) or (isinstance(given, np.ndarray) and given.dtype.kind in "UST"):
        raise Invalid("it holds text, where numbers are needed")
    if isinstance(given, np.ndarray | np.generic):
        is_listed = given.dtype.kind == "O" and depth <= _DEEPEST
        return dissect(given.tolist(), depth + 1) if is_listed else leaves.dissect(given)
    if not isinstance(given, Sequence) or depth > _DEEPEST:
        raise Invalid(f"it holds {'None' if given is None else a_type(given)}, where numbers are needed")
    if not (given and (leaves.is_tensor(given[0]) or isinstance(given[0], Sequence))) or _are_plain_rows(given):
        try:
            array = np.asarray(given)
            # NumPy makes floats of integers that it finds no one dtype for.
            if array.dtype in NAMES and not (array.dtype == float and (np.abs(array) >= 1 << 53).any()):
                return "numpy", NAMES[array.dtype], array
        except (ValueError, TypeError, RuntimeError):  # The way below says why.
            pass
    parts = [dissect(each, depth + 1) for each in given]
    if len(shapes := sorted({part[2].shape for part in parts})) > 1:
        raise Invalid(f"it holds arrays of shapes {shapes[0]} and {shapes[-1]}, which only a ragged= field can")
    kind, dtype, arrays = unify(parts)
    return kind, dtype, np.stack(arrays)


def plain(given: Any) -> Array:
    """The same in one of NumPy's own dtypes, which for a narrower float is float32."""
    _, dtype, array = dissect(np.asarray(given) if isinstance(given, np.ndarray) else given)
    if dtype not in EXOTIC:
        return array
    return plain(given.float()) if leaves.is_tensor(given) else fit(array, dtype, FLOAT32)


def _are_plain_rows(rows: Sequence[Any]) -> bool:
    """Whether the rows are lists of Python's numbers, which NumPy reads fastest by itself."""
    return type(rows[0]) is list and bool(rows[0]) and type(rows[0][0]) in (bool, int, float)


def unify(parts: Sequence[Numbers]) -> tuple[str, str, list[Array]]:
    """Some arrays in one dtype: the first of the highest kind that holds them all, or else a wider one."""
    typed = [part for part in parts if part[0] != "python"] or parts
    kind = "torch" if typed[0][0] == "torch" else "numpy"
    dtypes = list(dict.fromkeys(dtype for _, dtype, _ in (*typed, *parts)))
    rank = max(_RANKS[_arithmetic(dtype).kind] for dtype in dtypes)
    # For int64 and uint64 the wider dtype is a float, which is then no choice.
    wider = NAMES[np.result_type(*map(_arithmetic, dtypes))]
    *choices, last = [dtype for dtype in (*dtypes, wider) if _RANKS[_arithmetic(dtype).kind] == rank]
    for chosen in choices:
        with contextlib.suppress(Invalid):
            return kind, chosen, [fit(array, dtype, chosen) for _, dtype, array in parts]
    return kind, last, [fit(array, dtype, last) for _, dtype, array in parts]


def _arithmetic(dtype: str) -> np.dtype[Any]:
    return STORAGE[FLOAT32 if dtype in EXOTIC else dtype]


def fit(array: Array, dtype: str, to: str) -> Array:
    """The array in another dtype. It raises if a value would overflow, or lose a fraction or an imaginary part."""
    if dtype == to:
        return array
    wanted = _arithmetic(to)
    is_opaque = any(each in EXOTIC and each != BFLOAT16 for each in (dtype, to))
    if is_opaque or (array.dtype.kind == "c" and wanted.kind != "c"):
        raise Invalid(f"{describe(dtype)} is not converted to {describe(to)}")
    if dtype == BFLOAT16:
        array = casting.widened(array)
    with np.errstate(all="ignore"):
        out = held = array.astype(wanted)
    if to == BFLOAT16:
        casting.convert(held, FLOAT32, out := np.empty(held.shape, STORAGE[to]), to)
        held = casting.widened(out)
    elif np.can_cast(array.dtype, wanted):
        return out
    lost = np.isinf(held) > np.isinf(array) if wanted.kind in "fc" else held != array
    if lost.any():
        raise Invalid(f"{quote(array[lost].flat[0].item())} does not fit {describe(to)}")
    return out


def fit_field(array: Array, dtype: str, to: str, path: Path) -> Array:
    """`fit`, for a field of a table."""
    try:
        return fit(array, dtype, to)
    except Invalid as error:
        raise Invalid(
            f"{name_of(path)} has dtype {describe(dtype)}, but the table holds {describe(to)}, and {error}; "
            "the first write fixes a field's dtype, so create the table with like= and a wider one"
        ) from None


@functools.lru_cache(maxsize=256)
def sure_fits(dtype: np.dtype[Any]) -> dict[type, tuple[Any, Any]]:
    """For the common types of scalar, the range in which one needs no closer look to become this dtype."""
    fits: dict[type, tuple[Any, Any]] = {}
    for kind in {*_SCALARS, dtype.type} if dtype.kind != "c" else ():
        if np.can_cast(kind, dtype) and kind is not int:
            fits[kind] = -math.inf, math.inf
        elif dtype.kind == "f" and dtype.itemsize <= 8:
            fits[kind] = -float(np.finfo(dtype).max), float(np.finfo(dtype).max)
        elif dtype.kind in "iu" and np.dtype(kind).kind in "iu":
            fits[kind] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return fits
