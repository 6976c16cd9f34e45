"""A form's row gives exactly what the ordinary codec gives, by itself and stacked."""

import collections
import random
import struct

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker._limits import SHARED, Limits
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.queue.collate import items_in, stack
from tensorbroker.wire import codec
from tensorbroker.wire.form import Forms, form_of
from tensorbroker.wire.value import Value

LIMITS = Limits()
Pair = collections.namedtuple("Pair", "left right")

DTYPES = "?", "u1", "<i2", ">i2", "<u8", "<f2", "<f4", ">f8", "<c8", "<c16"
TORCH_DTYPES = torch.bool, torch.int64, torch.float32, torch.bfloat16, torch.complex128
SHAPES = (), (1,), (3,), (2, 5), (0,), (2, 0, 3), (17,), (3, 700)
VIEWS = lambda a: a, lambda a: a, lambda a: a.T if a.ndim == 2 else a, lambda a: a[::2] if a.ndim else a
NUMBERS = (False, True), (0, -1, 7, 2**63 - 1, -(2**63)), (0.0, -0.0, 1.5, 5e-324, float("inf"), float("nan"))
CONSTANTS = None, "", "text", b"", b"bytes"
UNUSUAL = 2**63, -(2**63) - 1, 10**40, "é", "x" * 300, 1j


def maker(plan, depth=0):
    """A function that makes trees of one random layout, with data from the generator that it is given."""
    kind, shape, view = plan.randrange(10 if depth < 3 else 6), plan.choice(SHAPES), plan.choice(VIEWS)
    dtype, torch_dtype, numbers = plan.choice(DTYPES), plan.choice(TORCH_DTYPES), plan.choice(NUMBERS)
    constant = plan.choice(CONSTANTS * 6 + UNUSUAL)
    leaves = (
        lambda data: view(np.array(data.integers(100, size=shape), dtype)),
        lambda data: view(torch.tensor(data.integers(100, size=shape)).to(torch_dtype)),
        lambda data: np.array(data.integers(100), dtype)[()],
        *[lambda data: numbers[data.integers(len(numbers))]] * 2,
        lambda data: constant,
    )
    if kind < len(leaves):
        return leaves[kind]
    children = [maker(plan, depth + 1) for _ in range(2 if kind == 9 else plan.randrange(5))]
    keys = plan.sample(["a", "b", "leaf", "list", 0, 7], len(children))
    branch = (list, tuple, lambda nodes: dict(zip(keys, nodes, strict=True)), Pair._make)[kind - len(leaves)]
    return lambda data: branch([child(data) for child in children])


def exactly(node):
    """All that tells one result from another."""
    if isinstance(node, dict):
        return dict, [(type(key), key, exactly(child)) for key, child in node.items()]
    if isinstance(node, list | tuple):
        return type(node), list(map(exactly, node))
    if isinstance(node, torch.Tensor):
        bits = node.reshape(-1).view(torch.uint8).tolist() if node.numel() else []
        return type(node), node.dtype, node.shape, node.requires_grad, bits
    if isinstance(node, np.ndarray | np.generic):
        return type(node), node.dtype.str, node.shape, node.flags.writeable, node.flags.aligned, node.tobytes()
    return type(node), struct.pack("d", node) if type(node) is float else node


def outcome(function, *args):
    try:
        return exactly(function(*args))
    except tb.Error as error:
        return type(error)


def received(value):
    """A value as a client gets it, in memory of its own."""
    return Value(value.layout, value.size, [bytearray(value.view(0, value.size))])


def ordinary(tree):
    return received(codec.Flat(tree, LIMITS).snapshot())


def packed(*trees, place=None):
    """The form and the row of each tree, from a writer that has seen the first one's like."""
    forms = Forms()
    assert forms.pack(trees[0], LIMITS) == (None, None)
    return [forms.pack(tree, LIMITS, place) for tree in trees]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(1, 4))])
@pytest.mark.parametrize("revive", [codec.as_sent, pytest.param(codec.as_numpy, marks=pytest.mark.system)])
def test_rows_give_what_the_codec_gives(seed, revive):
    plan, data, formed = random.Random(seed), np.random.default_rng(seed), 0
    for _ in range(200):
        make = maker(plan)
        trees = [make(data) for _ in range(3)]
        (form, *others), rows = zip(*packed(*trees), strict=True)
        if form is None:
            continue
        formed += 1
        assert others == [form, form] and set(map(len, rows)) == {form.stride}
        for tree, row in zip(trees, rows, strict=True):
            expected = outcome(codec.decode, ordinary(tree), LIMITS, revive)
            assert outcome(codec.decode, received(form.value(row)), LIMITS, revive) == expected
        blocks, runs = [b"odd" + rows[0] + rows[1], rows[2]], [(form.data, 2, 3), (form.data, 1, 0)]
        as_rows = [Value(b"", len(block), [block]) for block in blocks], runs, LIMITS
        as_values = list(map(ordinary, trees)), None, LIMITS
        assert outcome(items_in, *as_rows, revive) == outcome(items_in, *as_values, revive)
        assert outcome(stack, *as_rows, Buffers(1), revive) == outcome(stack, *as_values, Buffers(1), revive)
    assert 150 < formed < 200


def test_a_mid_sized_row_is_the_same_in_the_place_that_it_is_given():
    tree = {"flag": np.ones(3, bool), "obs": np.arange(9000.0).reshape(90, 100).T, "step": 3, "id": np.int16(4)}
    segment = Value(b"", SHARED, [np.zeros(SHARED, np.uint8)])
    ((form, (_, start, stop)),) = packed(tree, place=lambda size: (segment, 5, 5 + size))
    assert segment.frames[0][start:stop].tobytes() == packed(tree)[0][1]
    assert exactly(form.item(bytearray(segment.frames[0][start:stop]), codec.as_sent)) == exactly(tree)


def test_trees_that_differ_in_more_than_data_never_share_a_form():
    zeros = np.zeros(2, np.float32)
    trees = [1, True, 1.0, np.int64(1), np.array(1), torch.tensor(1), "a", b"a", "b", None, [], (), {}, [[]], [1], (1,)]
    trees += zeros, zeros.astype(">f4"), zeros.view(np.int32), zeros[None], torch.zeros(2), [[1], 1], [[1, 1]]
    trees += {"a": 1, "b": 1}, {"b": 1, "a": 1}, {1: 1}, {"1": 1}, torch.zeros(2).half(), torch.zeros(2).bfloat16()
    forms = Forms()
    for tree in trees:
        forms.pack(tree, LIMITS)
    for tree in trees:
        form, row = forms.pack(tree, LIMITS)
        assert exactly(form.item(bytearray(row), codec.as_sent)) == exactly(codec.decode(ordinary(tree), LIMITS))


@pytest.mark.parametrize(
    "tree", [*UNUSUAL, np.zeros(SHARED, np.uint8), [0] * 1000, np.array(["a"]), object()], ids=type
)
def test_a_large_or_unusual_tree_is_left_to_the_codec(tree):
    assert packed(tree, tree) == [(None, None)] * 2


@pytest.mark.parametrize("key", [True, 1.0])
def test_a_key_that_only_equals_an_integer_does_not_take_its_form(key):
    assert [form is None for form, _ in packed({1: 0}, {key: 0})] == [False, True]


def test_a_huge_integer_does_not_take_the_form_of_a_small_one():
    assert [form is None for form, _ in packed([1], [2**63], [2])] == [False, True, False]


@pytest.mark.parametrize("tree", [10**40, "x" * 300, np.zeros(SHARED, np.uint8)], ids=type)
def test_a_layout_that_is_no_form_is_refused(tree):
    with pytest.raises(tb.Invalid, match="a form must be"):
        form_of(codec.Flat(tree, LIMITS).data, LIMITS)
