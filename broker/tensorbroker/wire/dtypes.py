"""The names of dtypes on the wire: NumPy's type strings, and torch's names for those that NumPy lacks."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_NATIVE = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]

NAMES: dict[np.dtype[Any], str] = {
    dtype: dtype.str for native in _NATIVE for dtype in (native.newbyteorder("<"), native.newbyteorder(">"))
}

EXOTIC: dict[str, str] = {
    "bfloat16": "int16",
    "complex32": "int32",
    "float4_e2m1fn_x2": "uint8",
    "float8_e4m3fn": "uint8",
    "float8_e4m3fnuz": "uint8",
    "float8_e5m2": "uint8",
    "float8_e5m2fnuz": "uint8",
    "float8_e8m0fnu": "uint8",
}
"""Each dtype that NumPy lacks, and the integers that hold its bits."""

STORAGE: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in NAMES.values()},
    **{name: np.dtype(bits) for name, bits in EXOTIC.items()},
}
"""Every wire name, and the NumPy dtype that its data is handled as."""


@functools.cache
def describe(name: str) -> str:
    """The name that users know: float32, not <f4."""
    return name if name in EXOTIC else str(STORAGE[name])


_BY_DESCRIPTION = {describe(name): name for name in STORAGE}


def wire_name(description: str) -> str | None:
    """The mirror of `describe`. A dtype that cannot travel has None."""
    return _BY_DESCRIPTION.get(description)
