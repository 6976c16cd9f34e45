"""The programs share these ways to make values and to compare them."""

import numpy as np
import torch

WAIT = 30
"""A call that waits this many seconds has failed. The interpreter itself is given up only later."""

torch.set_num_threads(1)


def noise(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).uniform(0, 100, shape).astype(dtype)


def assert_same(actual, expected, path="the value"):
    """Two trees must have the same types, keys, dtypes, shapes and bits."""
    assert type(actual) is type(expected), f"{path} is a {type(actual)}, not a {type(expected)}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{path} has the keys {list(actual)}, not {list(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, not {len(expected)}"
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{path}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic | torch.Tensor):
        found, wanted = (actual.dtype, actual.shape), (expected.dtype, expected.shape)
        assert found == wanted, f"{path} is {found}, not {wanted}"
        assert _bits(actual) == _bits(expected), f"{path} has other contents"
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected), f"{path} is {actual}, not {expected}"  # This tells NaN and -0.0 too.
    else:
        assert actual == expected, f"{path} differs"


def _bits(array):
    if isinstance(array, torch.Tensor):
        array = array.detach().flatten().contiguous().view(torch.uint8).numpy()
    return array.tobytes()
