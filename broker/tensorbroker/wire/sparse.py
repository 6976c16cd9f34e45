"""The few elements in which one block of an array differs from another, in few bytes.

Elements are compared as unsigned integers, so NaNs and negative zeros are like any others. An optimizer's step moves a
float to a neighbouring one, which as an integer differs by 1 or 2. A patch is one zstd frame. It holds the gaps between
the changed elements, and then their differences in zigzag form, each as planes of bytes from the lowest to the highest.
"""

from typing import Any, cast

import cramjam
import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.wire.dtypes import Array

_GAP = np.dtype("<u4")


def is_sparse(changed: int, elements: int) -> bool:
    """A block with more changes takes longer to encode than a link of 1 Gbit/s takes to carry it whole."""
    return 4 * changed <= elements


def encode(old: Array, new: Array, places: Array) -> bytes:
    """The patch for the elements at some ascending `places`."""
    differences = new.take(places) - old.take(places)
    zigzag = (differences << 1) ^ -(differences >> (8 * new.itemsize - 1))
    gaps = (np.diff(places, prepend=-1) - 1).astype(_GAP)
    planes = [each.view(np.uint8)[byte :: each.itemsize] for each in (gaps, zigzag) for byte in range(each.itemsize)]
    return bytes(cramjam.zstd.compress(cast(Any, np.concatenate(planes)), level=1))


def apply(patch: memoryview, changed: int, block: Array) -> None:
    """Changes so many elements of a block in place."""
    if not is_sparse(changed, len(block)):
        raise Invalid(f"a delta changes {changed:,} elements in a block of {len(block):,}")
    planes = np.empty((_GAP.itemsize + block.itemsize, changed), np.uint8)
    try:
        size = cramjam.zstd.decompress_into(bytes(patch), cast(Any, planes.reshape(-1)))
    except cramjam.DecompressionError as error:
        raise Invalid(f"a delta is corrupt, or expands past its size: {error}") from None
    if size != planes.size:
        raise Invalid(f"a delta's block expands to {size:,} bytes, but declares {planes.size:,}")
    gaps, zigzag = _joined(planes[: _GAP.itemsize], _GAP), _joined(planes[_GAP.itemsize :], block.dtype)
    places = np.cumsum(gaps, dtype=np.int64) + np.arange(changed)
    if places[-1] >= len(block):
        raise Invalid("a delta changes an element past the end of its block")
    block[places] += (zigzag >> 1) ^ -(zigzag & 1)


def _joined(planes: Array, dtype: np.dtype[Any]) -> Array:
    joined = np.empty((planes.shape[1], len(planes)), np.uint8)
    for index, plane in enumerate(planes):  # NumPy transposes rows this short several times more slowly.
        joined[:, index] = plane
    return joined.view(dtype).reshape(-1)
