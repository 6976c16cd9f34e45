"""Trees to values and back, bit for bit."""

import collections
import enum

import numpy as np
import pytest
import torch
import zmq
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import tensorbroker as tb
from tensorbroker._limits import CHUNK, Limits
from tensorbroker.net import transport
from tensorbroker.wire import codec
from tensorbroker.wire.value import Value

LIMITS = Limits()

NUMPY_DTYPES = sorted({np.dtype(code).newbyteorder(order).str for code in "?bhilqBHILQefdgFDG" for order in "<>"})
TORCH_DTYPES = sorted(
    {
        str(dtype).removeprefix("torch.")
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    }
    - {"bcomplex32"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)


def encode(tree, **options):
    return codec.Flat(tree, LIMITS, **options).snapshot()


def decode(value, revive=codec.as_sent):
    return codec.decode(Value(value.layout, value.size, [bytearray(frame) for frame in value.frames]), LIMITS, revive)


def exactly(tree):
    """A form of a tree that compares equal only if every type and every bit does."""
    if isinstance(tree, dict):
        return [(key, exactly(child)) for key, child in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [exactly(child) for child in tree]
    if isinstance(tree, np.ndarray | np.generic):
        return isinstance(tree, np.ndarray), tree.dtype.str, tree.shape, tree.tobytes()
    return type(tree), repr(tree)


dtypes = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.complex_number_dtypes()
leaves = st.one_of(
    arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)),
    st.sampled_from([None, True, np.float32(2), np.int8(-3), np.bool_(True), "x" * 999, b"y" * 999, "\ud800"]),
    st.integers(-(2**70), 2**70) | st.floats() | st.complex_numbers() | st.binary() | st.text("aé\0😀"),
)
trees = st.recursive(
    leaves,
    lambda child: (
        st.lists(child) | st.tuples(child, child) | st.dictionaries(st.text("aé.") | st.integers(-9, 9), child)
    ),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck))
@given(trees)
def test_any_tree_comes_back_exactly(tree):
    assert exactly(decode(encode(tree))) == exactly(tree)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_numpy_dtype_keeps_its_bits(dtype):
    array = np.frombuffer(np.random.default_rng(0).bytes(96), dtype)
    assert exactly(decode(encode(array))) == exactly(array)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", TORCH_DTYPES)
def test_every_torch_dtype_keeps_its_bits_in_any_shape(name):
    bits = torch.arange(256, dtype=torch.uint8)
    tensor = bits.view(getattr(torch, name))
    whole, scalar, empty, strided = decode(encode([tensor, tensor[3], tensor[:0].reshape(0, 2), tensor[::2]]))
    size = tensor.element_size()
    assert {part.dtype for part in (whole, scalar, empty, strided)} == {tensor.dtype}
    assert (scalar.shape, empty.shape) == ((), (0, 2))
    assert torch.equal(whole.view(torch.uint8), bits)
    assert torch.equal(scalar.reshape(1).view(torch.uint8), bits[3 * size : 4 * size])
    assert torch.equal(strided.view(torch.uint8), bits.reshape(-1, size)[::2].flatten())


@pytest.mark.parametrize("side", [4, 300], ids=["packed", "own frame"])
@pytest.mark.parametrize(
    "twist",
    [np.asfortranarray, np.transpose, np.flip, lambda a: a[::2, 1::3], lambda a: np.broadcast_to(a[0], a.shape)],
    ids=["fortran", "transposed", "reversed", "strided", "broadcast"],
)
def test_an_array_in_any_memory_order_keeps_its_values(side, twist):
    array = twist(np.arange(side * side, dtype=">f8").reshape(side, side))
    np.testing.assert_array_equal(decode(encode(array)), array, strict=True)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([1 + 2j, 3j]).conj(),
        torch.tensor([1 + 2j, 3j]).conj().imag,
        torch.ones(2, requires_grad=True) * 3,
        torch.nn.Parameter(torch.ones(2)),
        torch.arange(6).reshape(2, 3).T,
        torch.arange(3.0).bfloat16().expand(2, 3),
        torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.tensor(True),
    ],
    ids=["conjugate", "negated", "gradient", "parameter", "transposed", "expanded", "channels last", "0-d"],
)
def test_an_awkward_tensor_comes_back_plain_and_equal(tensor):
    back = decode(encode(tensor))
    assert (type(back), back.requires_grad, back.dtype) == (torch.Tensor, False, tensor.dtype)
    assert torch.equal(back, tensor)


def test_subclasses_come_back_as_their_plain_types():
    point, level = type("point", (tuple,), {}), enum.IntEnum("level", "low high")
    tree = collections.OrderedDict(point=point((1, 2)), level=level.high, data=bytearray(b"ab"), name=np.str_("n"))
    assert repr(decode(encode(tree))) == repr({"point": (1, 2), "level": 2, "data": b"ab", "name": "n"})


def test_lists_that_look_like_the_layouts_own_tags_stay_lists():
    tree = [["leaf", 0], ["int", "ff"], ("list",), []]
    assert decode(encode(tree)) == tree


@pytest.mark.parametrize(
    "leaf",
    [
        object(),
        {1, 2},
        np.zeros(1, "datetime64[s]"),
        np.zeros(1, [("field", "f4")]),
        np.ma.masked_array([1], [True]),
        torch.eye(2).to_sparse(),
        torch.ones(1, device="meta"),
        {(1, 2): 0},
    ],
    ids=["object", "set", "dates", "records", "masked", "sparse", "meta", "tuple key"],
)
def test_what_cannot_travel_is_refused_by_its_path(leaf):
    with pytest.raises(tb.Invalid, match=r"'outer\.1'"):
        encode({"outer": [0, leaf]})


def test_a_tree_that_holds_itself_is_refused():
    tree = []
    tree.append(tree)
    with pytest.raises(tb.LimitExceeded, match="tree_depth"):
        encode(tree)


@pytest.mark.parametrize("size", [8, 1 << 20, CHUNK + 1])
def test_a_snapshot_is_independent_of_its_source(size):
    array, tensor = np.ones(size, np.uint8), torch.ones(size, dtype=torch.uint8)
    value = encode([array, tensor])
    array[:] = tensor[:] = 0
    assert all(leaf.all() for leaf in decode(value))


def test_small_leaves_share_a_frame_and_a_megabyte_has_its_own():
    value = encode([np.ones(3), np.ones(1 << 20, np.uint8), *[np.ones(5)] * 100])
    assert [len(frame) >= 1 << 20 for frame in value.frames] == [False, True]
    assert len(value.frames[1]) == 1 << 20


def test_a_megabyte_is_copied_once_when_sent_and_not_at_all_when_decoded():
    source = np.ones(1 << 18, np.float32)
    assert np.shares_memory(codec.Flat(source, LIMITS).arrays[0], source)
    value = encode(source)
    with zmq.Context() as context, context.socket(zmq.PAIR) as sender, context.socket(zmq.PAIR) as receiver:
        sender.bind("inproc://codec")
        receiver.connect("inproc://codec")
        transport.send(sender, value.frames)
        received = receiver.recv(copy=False)
    decoded = codec.decode(Value(value.layout, value.size, [received]), LIMITS)
    assert np.shares_memory(decoded, np.frombuffer(value.frames[0], np.uint8))
    assert decoded.all() and not np.shares_memory(decoded, source)


@pytest.mark.parametrize(("dtype", "shift"), [(torch.float32, 1), (torch.float64, 4), (torch.complex128, 8)])
def test_an_unaligned_frame_gives_an_aligned_tensor(dtype, shift):
    tensor = torch.arange(20_000).to(dtype)
    value = encode(tensor)
    memory = np.zeros(value.size + 128, np.uint8)
    frame = memory[-memory.ctypes.data % 64 + shift :][: value.size]
    frame[:] = np.frombuffer(value.frames[0], np.uint8)
    back = codec.decode(Value(value.layout, value.size, [frame]), LIMITS)
    assert back.data_ptr() % tensor.element_size() == 0
    assert torch.equal(back, tensor)


def test_only_tensors_that_read_the_same_memory_the_same_way_are_tied():
    square = torch.arange(4.0).reshape(2, 2)
    tree = [square, square.detach(), square.T, square[0], square.view(torch.int32)]
    flat = codec.Flat(tree, LIMITS, tie=True)
    assert len(flat.arrays) == 4
    assert all(map(torch.equal, decode(flat.snapshot()), tree))
