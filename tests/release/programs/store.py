"""These programs write and check a store."""

import math

import numpy as np
import torch

from tests.release.programs.helpers import WAIT, assert_same, noise

NUMPY_DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", ">i4", ">f8"]
TORCH_DTYPES = ["bool", "uint8", "int64", "float16", "float32", "float64", "complex64", "bfloat16", "float8_e4m3fn"]


def every_leaf():
    return {
        "plain": [None, True, False, 0, -7, 1.5, -0.0, math.inf, math.nan, 1 - 2j, "", "naïve ✓", b"", b"\x00\xff"],
        "integers": [2**63 - 1, 2**63, 2**64, -(2**63), -(2**63) - 1, 10**100, -(10**100)],
        "long": ("long text ✓ " * 10_000, bytes(range(256)) * 400),
        "arrays": {dtype: noise(1, (2, 3), dtype) for dtype in NUMPY_DTYPES},
        "scalars": [np.float32(1.5), np.int8(-3), np.bool_(True)],
        "shapes": [np.array(2.5), np.empty((0, 3)), noise(2, (4, 6))[::2, ::-1], noise(3, (3, 4)).T],
        "tensors": {name: torch.from_numpy(noise(4, (2, 3))).to(getattr(torch, name)) for name in TORCH_DTYPES},
        "nested": {1: [(), [], {}], "deep": ({"list": ["leaf", 0]}, [torch.tensor(3)])},
    }


def contents():
    return {
        "every leaf": every_leaf(),
        "a lone leaf": "text",
        "large enough for shared memory": torch.from_numpy(noise(5, 150_000)).bfloat16(),
        "large enough for chunks": {"array": noise(6, 1_100_000), "beside it": 1},
    }


def write(client):
    store, values = client.store(), contents()
    store["every leaf"] = "overwritten"
    store["deleted"] = 1
    store["every leaf"] = values.pop("every leaf")
    store.set_many(values)
    del store["deleted"]


def check(client):
    store, expected = client.store(), contents()
    assert sorted(store) == sorted(expected)
    assert len(store) == len(expected)
    assert "deleted" not in store
    assert_same(store.get_many(list(expected)), expected)
    assert_same(store.wait("every leaf", timeout=WAIT), expected["every leaf"])
    assert_same(store.pop("a lone leaf"), "text")


def add(client, key, amount):
    """A list is added as an array."""
    if isinstance(amount, list):
        return client.store("counters").add(key, np.array(amount)).tolist()
    return client.store("counters").add(key, amount)


def compare_set(client, expected, value):
    """Each number stands for a tree that is made from it, and None stands for an absent key."""

    def tree(seed):
        return None if seed is None else {"array": noise(seed, 5), "rest": [torch.ones(2).bfloat16(), "text", 2**70]}

    return client.store("agreement").compare_set("leader", tree(expected), tree(value))
