"""Ids and priorities as users have them, in a list, an array or a tensor on any device, to checked columns."""

from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.protocol.settings import check_priorities
from tensorbroker.wire import leaves
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.schema import FLOAT64, INT64


def as_ids(given: Any) -> Array:
    return _vector("ids", given, "iu", None).astype(INT64.dtype, copy=False)


def as_priorities(given: Any, count: int) -> Array:
    priorities = _vector("priorities", given, "fiu", count).astype(FLOAT64.dtype, copy=False)
    if count:
        check_priorities(priorities)
    return priorities


def _vector(name: str, given: Any, kinds: str, count: int | None) -> Array:
    if type(given) is not np.ndarray:
        if leaves.is_tensor(given):
            given = given.detach().cpu()
            given = (given.double() if given.is_floating_point() else given).numpy()
        try:
            given = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Invalid(f"{name} must be a list, an array or a tensor of numbers: {error}") from None
    if given.dtype.kind not in kinds and given.size:
        raise Invalid(f"{name} must be {'numbers' if 'f' in kinds else 'integers'}, not {given.dtype}")
    vector: Array = given[:, 0] if given.shape[1:] == (1,) else given
    if vector.ndim != 1 or count not in (None, len(vector)):
        raise Invalid(f"{name} has shape {given.shape}, but must have shape ({'n' if count is None else count},)")
    return vector
