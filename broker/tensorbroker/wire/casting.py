"""Floating-point arrays in fewer bits, and back. Only NumPy is used: torch's threads hang in a forked child."""

from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire.deferred import Deferred
from tensorbroker.wire.dtypes import NAMES, STORAGE, Array

BFLOAT16, FLOAT32 = "bfloat16", NAMES[np.dtype(np.float32)]
BLOCK = 1 << 16  # This many elements are cast at a time, so that the temporaries stay in the cache.

_CHOICES = {"bfloat16": BFLOAT16, "float16": NAMES[np.dtype(np.float16)], "float32": FLOAT32}


def choose(given: Any) -> str:
    """The wire name of a dtype to cast to, given as torch's, NumPy's, or by name."""
    name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
    if name not in _CHOICES:
        raise Invalid(f"cast must be one of {', '.join(_CHOICES)}, not {quote(given)}")
    return _CHOICES[name]


def is_float(dtype: str) -> bool:
    return dtype == BFLOAT16 or (dtype in STORAGE and STORAGE[dtype].kind == "f")


def narrows(dtype: str, to: str) -> bool:
    return is_float(dtype) and STORAGE[dtype].itemsize > STORAGE[to].itemsize


def convert(source: Array, dtype: str, out: Array, to: str) -> None:
    """Fills `out`, rounding to the nearest. An array of bfloat16 is one of 16-bit integers."""
    if dtype == to:
        out[...] = source
        return
    if dtype == BFLOAT16:
        if to == FLOAT32:
            np.left_shift(source.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
            return
        source = widened(source)
    with np.errstate(over="ignore", invalid="ignore"):
        if to != BFLOAT16:
            out[...] = source
            return
        single = source.astype(np.float32, copy=False).reshape(-1)
    bits = single.view(np.uint32)
    rounded = ((bits >> 16 & 1) + 0x7FFF + bits) >> 16  # Ties round to even.
    rounded[np.isnan(single)] = 0x7FC0  # Rounding could have made a NaN infinite, or zero.
    out.view(np.uint16)[...] = rounded.reshape(out.shape)


def widened(bfloat16: Array) -> Array:
    out = np.empty(bfloat16.shape, np.float32)
    convert(bfloat16, BFLOAT16, out, FLOAT32)
    return out


class Narrowed(Deferred):
    """Stands for an array in a narrower dtype. The cast happens during the snapshot, so it costs no second model."""

    def __init__(self, source: Array, to: str) -> None:
        super().__init__(source.shape, to)
        self._source, self._to = source, to

    def copy_to(self, out: Array) -> None:
        source, flat = self._source.reshape(-1), out.reshape(-1)
        for start in range(0, len(flat), BLOCK):
            convert(source[start : start + BLOCK], NAMES[source.dtype], flat[start : start + BLOCK], self._to)
