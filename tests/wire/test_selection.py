"""A selection of keys decodes to just those, however the value lies in frames."""

import numpy as np
import pytest

from tensorbroker._limits import Limits
from tensorbroker.wire import codec, multipart
from tensorbroker.wire.codec import select
from tensorbroker.wire.value import Value


def _sent(value):
    manifest, messages = multipart.split([value], lambda _: False)
    reassembler = multipart.Reassembler(map(list, manifest), Limits(), None)
    for frames in messages:
        reassembler.add(frames)
    assert reassembler.complete
    return reassembler.finish(bytes)[0]


@pytest.mark.parametrize("seed", range(30))
def test_a_selection_holds_its_keys_and_only_their_bytes(seed):
    rng = np.random.default_rng(seed)

    def array():
        return rng.integers(256, size=rng.choice([0, 1, 63, 64, 1000, 70_001, 200_000]), dtype=np.uint8)

    tree = {key: {"w": array(), "rest": [array(), (7, 1 << 70, "leaf")]} for key in "abcd"}
    value = codec.Flat(tree, Limits()).snapshot()
    if seed % 2:  # cut anew, with no regard for the leaves
        whole = codec.copied(value).frames[0]
        value = Value(value.layout, value.size, np.split(whole, range(6400, len(whole), 6400)))
    keys = [key for key in tree if rng.random() < 0.5]
    part = _sent(select(value, [*keys, "absent"], Limits()))
    assert codec.same(codec.decode(part, Limits()), {key: tree[key] if key in keys else None for key in tree})
    assert part.size <= sum(tree[key]["w"].size + tree[key]["rest"][0].size + 128 for key in keys)


def test_a_leaf_that_ends_in_the_gap_after_a_frame_keeps_its_length():
    flat = codec.Flat({"a": np.ones(60, np.uint8), "b": np.ones(4, np.uint8)}, Limits())
    value = Value(flat.data, flat.layout.size, [b"\x01" * 50, b"\x01" * 4])
    assert codec.decode(_sent(select(value, ["a"], Limits())), Limits())["a"].tolist() == [1] * 50 + [0] * 10
