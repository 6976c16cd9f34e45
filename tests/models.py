"""Models that drift as they do under an optimizer, for the tests of deltas."""

import numpy as np

from tensorbroker._limits import CHUNK
from tensorbroker.wire import codec

LARGE, SMALL = 3 * CHUNK // 2, 50_000
"""Elements of two bytes in a layer. A large model is sent in the background, and in many chunks."""


def model(elements=SMALL, seed=0):
    rng = np.random.default_rng(seed)
    layers = {name: {"w": rng.integers(1 << 16, size=elements, dtype=np.uint16).view(np.float16)} for name in "ab"}
    return layers | {"bias": rng.random(100, np.float32), "step": 0}


def step(tree, share=0.01):
    """Moves a share of each layer's elements to neighbouring floats, in place. Some of those are NaNs."""
    rng = np.random.default_rng(tree["step"])
    for name in "ab":
        bits = tree[name]["w"].view(np.uint16)
        places = rng.integers(len(bits), size=int(share * len(bits)))
        bits[places] += rng.choice(np.array([1, 0xFFFF], np.uint16), len(places))
    tree["bias"] += 1
    tree["step"] += 1
    return tree


def size_of(tree):
    return 2 * tree["a"]["w"].nbytes


def follows(subscriber, tree):
    """Whether the next version that a subscriber loads is that tree, bit for bit. Its target holds only zeros."""
    target = {name: {"w": np.zeros_like(tree[name]["w"])} for name in "ab"} | {"bias": np.zeros(100, "f4"), "step": -1}
    while target["step"] < tree["step"]:
        subscriber.load_into(target, wait=True)
    return codec.same(target, tree)
