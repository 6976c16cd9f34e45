"""Headers and layouts that come from anyone are checked before anything is allocated."""

import contextlib
import random
import tracemalloc

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.wire import codec, header, layout
from tensorbroker.wire.value import Value


def parse(tree, *leaves, **limits):
    return layout.parse(msgpack.packb([tree, leaves]), Limits(**limits))


def test_a_header_is_the_tag_and_a_msgpack_map():
    fields = {"op": "x", "data": b"\xff", "nested": {3: [None]}}
    assert header.pack(fields) == b"TB\x01" + msgpack.packb(fields)
    assert header.unpack(header.pack(fields)) == fields


@pytest.mark.parametrize(
    "data",
    [
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\xdd\x00\x00\xc3\x50" * 1000 + bytes(50_000),
        b"\x91" * 5000,
        b"\x81\x90\x00",
        b"\xa1\xff",
        b"\xd6\xff\0\0\0\0",
    ],
    ids=["array", "map", "bytes", "nested arrays", "deep", "list as key", "not UTF-8", "extension"],
)
def test_bad_msgpack_is_invalid_and_allocates_little(data):
    tracemalloc.start()
    try:
        with pytest.raises(tb.Invalid, match="the thing is not valid msgpack"):
            header.loads(data, "the thing")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("leaf", "words"),
    [
        (["pickle", "|u1", [1]], "kind, dtype, shape"),
        (["numpy", "|u1"], "kind, dtype, shape"),
        (["numpy", "|O", [1]], "unknown dtype"),
        (["numpy", "|V8", [1]], "unknown dtype"),
        (["numpy", "|u1", [-1]], "impossible shape"),
        (["numpy", "|u1", [1.0]], "impossible shape"),
        (["numpy", "|u1", [1] * 100], "impossible shape"),
        (["numpy", "|u1", [0, 2**62, 2**62]], "impossible shape"),
        (["scalar", "|u1", [2]], "impossible shape"),
    ],
    ids=str,
)
def test_an_impossible_leaf_is_invalid(leaf, words):
    with pytest.raises(tb.Invalid, match=words):
        parse(["leaf", 0], leaf)


@pytest.mark.parametrize("node", [["leaf", 0], ["leaf", -1], ["int", "xyz"], ["set", 1], [], {1.5: 0}], ids=str)
def test_an_unknown_node_is_invalid(node):
    with pytest.raises(tb.Invalid, match="unknown node"):
        parse({"key": node})


@pytest.mark.parametrize(("limit", "needed"), [("value_bytes", 72), ("leaves", 2), ("tree_depth", 2)])
def test_each_limit_admits_its_figure_and_no_more(limit, needed):
    value = {"a": ["list", ["leaf", 0], ["leaf", 1]]}, ["numpy", "<f8", []], ["numpy", "<f8", []]
    assert parse(*value, **{limit: needed}).size == 72
    with pytest.raises(tb.LimitExceeded, match=limit):
        parse(*value, **{limit: needed - 1})


def test_a_damaged_layout_is_refused_or_decodes_and_raises_nothing_else():
    tree = {"a": [np.ones((2, 3), np.float32), 2**70, "é"], "b": (np.int8(1), 1j, b"\xff"), 3: np.ones(0)}
    limits, rng, accepted = Limits(value_bytes=1 << 16), random.Random(0), 0
    sound = codec.Flat(tree, limits).data
    for _ in range(5000):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(sound)])
        with contextlib.suppress(tb.Invalid, tb.LimitExceeded):
            size = layout.parse(bytes(data), limits).size
            codec.decode(Value(bytes(data), size, [bytearray(size)]), limits)
            accepted += 1
    assert 0 < accepted < 5000
