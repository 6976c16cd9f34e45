"""Numbers take the dtype of their field, unless they would overflow or lose a fraction."""

import fractions
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import tensorbroker as tb
from tensorbroker.wire import NAMES, numbers

TAKEN = [
    (np.float32, np.array([0.1, np.inf, 1e-300])),
    (np.float32, np.array([1, -100])),
    (np.float32, np.array([True])),
    (np.float32, np.array([0.5], ">f8")),
    (np.float32, torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True)),
    (np.float16, [1, 0.5, np.float32(2), np.array(3), torch.tensor(4.0, requires_grad=True)]),
    (np.uint8, (0, 255)),
    (np.int64, np.array([2.0, -3.0])),
    (np.int8, np.array([127], np.uint64)),
    (np.bool_, [0, 1.0, True]),
    (np.complex64, np.array([1.5])),
]
REFUSED = [
    (np.int64, [1, 0.5], "0.5"),
    (np.int64, np.array([np.nan]), "nan"),
    (np.int64, np.array([1e30]), "1e\\+30"),
    (np.int64, np.array([1 << 63], np.uint64), "9223372036854775808"),
    (np.uint8, [256], "256"),
    (np.uint8, np.array([-1]), "-1"),
    (np.bool_, [2], "2"),
    (np.float32, [1e300], "1e\\+300"),
    (np.float16, np.array([70_000]), "70000"),
    (np.float64, [1j], "complex128"),
]


def values(column):
    return [each.item() if hasattr(each, "item") else each for each in column]


def write_steps(replay, column):
    stream = replay.stream()
    for value in column:
        stream.add({"x": value})


def update(replay, column):
    replay.insert({"x": [0] * len(column)})
    replay.update(next(replay.scan(100)).ids[-len(column) :], {"x": column})


WRITES = {"insert": lambda replay, column: replay.insert({"x": column}), "add": write_steps, "update": update}


@pytest.mark.parametrize("write", WRITES)
def test_a_field_takes_numbers_that_it_can_hold(client, write):
    for index, (dtype, column) in enumerate(TAKEN):
        replay = client.replay(f"t{index}", capacity=100, like={"x": dtype(0)})
        WRITES[write](replay, column)
        got = next(replay.scan(100)).data["x"]
        assert (got.dtype, got.tolist()) == (dtype, np.array(values(column)).astype(dtype).tolist())


@pytest.mark.parametrize("write", WRITES)
def test_a_field_refuses_the_others_and_names_like(client, write):
    for index, (dtype, column, culprit) in enumerate(REFUSED):
        replay = client.replay(f"t{index}", capacity=100, like={"x": dtype(0)})
        with pytest.raises(tb.Invalid, match=f"^'x' has dtype .*, and {culprit} .*like="):
            WRITES[write](replay, [0, *values(column)] if write == "add" and dtype is not np.int64 else column)
        assert all(set(part.data["x"].tolist()) <= {0, 1} for part in replay.scan(100))


def test_bfloat16_and_ragged_fields_do_the_same(client):
    like = {"x": torch.zeros((), dtype=torch.bfloat16), "tokens": np.zeros(1, np.uint8)}
    replay = client.replay("t", capacity=8, like=like, ragged="tokens")
    replay.insert({"x": [1.5], "tokens": [np.array([1, 2])]})
    for batch in {"x": [3.4e38], "tokens": [[1]]}, {"x": [1], "tokens": [[1, 2.5]]}:
        with pytest.raises(tb.Invalid, match="like="):
            replay.insert(batch)
    data = next(replay.scan(8)).data
    assert (data["x"].tolist(), data["x"].dtype, data["tokens"][0].dtype) == ([1.5], torch.bfloat16, np.uint8)


def test_a_writer_that_comes_second_fits_the_fields_of_the_first(client, connect):
    late = connect().replay("t", capacity=8)
    with pytest.raises(tb.Timeout):
        late.sample(1, timeout=0)  # It has now seen the table with no fields.
    client.replay("t").insert({"x": np.float32([1])})
    late.insert({"x": np.float64([2])})
    assert next(late.scan(8)).data["x"].tolist() == [1, 2]


def shapes(tree):
    if isinstance(tree, dict | list | tuple):
        return {key: shapes(each) for key, each in tree.items()} if isinstance(tree, dict) else list(map(shapes, tree))
    return " ".join(map(str, tree.shape))


@pytest.mark.parametrize(
    ("batch", "found"),
    [
        ([1, 2], "2"),
        ({"a": [[1, 2, 3], [4, 5, 6]], "b": (True, False)}, {"a": "2 3", "b": "2"}),
        (([1, 2], [(0.5, 1, 2)] * 2), ["2", "2 3"]),
        ({"a": [np.ones(3)] * 2}, {"a": ["3", "3"]}),
        ({"a": [np.ones(2)] * 2, "b": np.ones(2)}, {"a": ["2", "2"], "b": "2"}),
        ({"a": [np.ones(3)] * 2, "b": np.ones(2)}, {"a": "2 3", "b": "2"}),
        ({"a": [np.ones(2)] * 2, "b": [1, 2]}, {"a": "2 2", "b": "2"}),
        (((np.ones(2),) * 2, (1, 2)), ["2 2", "2"]),
        (((np.ones(3),) * 2, [1, 2]), ["2 3", "2"]),
        (((np.ones(2),) * 2, [1, 2]), [["2", "2"], "2"]),
        ({"a": [np.ones(3)] * 2, "b": [1, 2, 3]}, {"a": ["3", "3"], "b": "3"}),
        ({"a": [torch.ones(3, requires_grad=True)] * 2, "b": [torch.tensor(1)] * 2}, {"a": "2 3", "b": "2"}),
    ],
)
def test_a_list_is_a_column_unless_it_was_always_a_branch(client, batch, found):
    replay = client.replay("t", capacity=100)
    replay.insert(batch)
    assert shapes(next(replay.scan(100)).data) == found
    count = len(replay)
    replay.insert(batch)
    assert len(replay) == 2 * count


def test_in_a_step_a_list_is_an_array_and_in_like_a_branch(client):
    step = {"list": [1.0, 2.0], "tuple": (1, 2)}
    client.replay("steps", capacity=8).stream().add(step)
    client.replay("like", capacity=8, like=step).stream().add(step)
    assert shapes(client.replay("steps").sample(3).data) == {"list": "3 2", "tuple": ["3", "3"]}
    assert shapes(client.replay("like").sample(3).data) == {"list": ["3", "3"], "tuple": ["3", "3"]}


@pytest.mark.parametrize("entry", [np.ones(2), {"p": np.ones(2)}], ids=str)
def test_a_branch_that_is_as_long_as_its_batch_gets_a_warning(client, caplog, entry):
    client.replay("longer", capacity=8).insert({"o": [entry] * 3, "r": np.ones(2)})
    for _ in range(2):
        client.replay("t", capacity=8).insert({"o": [entry] * 2, "r": np.ones(2)})
    assert [line.startswith("the list 'o' is as long as its batch") for line in caplog.messages] == [True]


@pytest.mark.parametrize("kind", [list, tuple])
def test_rows_are_not_taken_for_the_columns_of_a_branch(client, kind):
    replay, rows = client.replay("t", capacity=8, like={"o": kind([0, 0])}), [kind([1, 2]), kind([3, 4])]
    with pytest.raises(tb.Invalid, match=r"'o' is a list of rows.*tuple\(zip\(\*rows\)\)"):
        replay.insert({"o": rows})
    replay.insert({"o": tuple(zip(*rows, strict=True))})
    assert next(replay.scan(8)).data["o"][0].tolist() == [1, 3]


def test_long_integers_in_a_list_stay_exact(client):
    columns = {"a": [5, (1 << 63) + 1], "b": [(1 << 53) + 1, np.uint64(5)]}
    replay = client.replay("t", capacity=8, like={"a": np.uint64(0), "b": 0})
    replay.insert(columns)
    assert {key: each.tolist() for key, each in next(replay.scan(8)).data.items()} == columns


def test_a_ragged_field_takes_a_dtype_that_holds_its_first_batch(client):
    (replay := client.replay("t", capacity=8, ragged="a")).insert({"a": [[1, 2], [], [0.5]]})
    assert [each.tolist() for each in next(replay.scan(8)).data["a"]] == [[1, 2], [], [0.5]]


def test_empty_lists_are_an_empty_batch(client):
    replay = client.replay("t", capacity=8, like={"obs": np.zeros(3), "reward": 0.0})
    replay.insert({"obs": [], "reward": ()})
    assert len(replay) == 0


@pytest.mark.parametrize(
    ("column", "cause"),
    [([[1], [1, 2]], "ragged="), ([1, None], "None"), ([1, "a"], "text"), ([1 << 70], "64 bits"), ([[1]], "shape")],
)
def test_a_list_that_is_no_column_is_named(client, column, cause):
    with pytest.raises(tb.Invalid, match=f"^'x'.*{cause}"):
        client.replay("t", capacity=8, like={"x": 0}).insert({"x": column})
    with pytest.raises(tb.Invalid, match=r"^'x': it holds None"):
        client.replay("new", capacity=8).insert({"x": [0.5, None]})


@pytest.mark.parametrize(
    ("items", "dtype"),
    [
        ([np.float32(0.5), np.float64(2), 1, True], "float32"),
        ([1.5, np.float32(2)], "float32"),
        ([np.int64(1), np.array(0.5, np.float32)], "float32"),
        ([np.int32(1), 0.5], "float64"),
        ([np.uint8([1]), np.int64([-300])], "int64"),
        ([np.float32(1), 1e300], "float64"),
        ([1, torch.tensor(0.5, dtype=torch.bfloat16), np.float64(2)], "torch.bfloat16"),
    ],
)
def test_a_stacked_batch_takes_a_dtype_that_holds_all_its_numbers(client, items, dtype):
    queue = client.queue("q", capacity=8)
    for item in items:
        queue.put({"x": item})
    with queue.batches(len(items)) as batches:
        batch = next(batches)["x"]
    assert (str(batch.dtype), batch.reshape(-1).tolist()) == (dtype, values(items))


def test_a_stacked_batch_refuses_integers_that_no_dtype_holds(client):
    queue = client.queue("q", capacity=8)
    queue.put(np.int64(-1))
    queue.put(np.uint64((1 << 64) - 1))
    with pytest.raises(tb.Invalid, match="does not fit"), queue.batches(2) as batches:
        next(batches)
    assert len(queue) == 2


def test_a_store_adds_numbers_that_its_array_can_hold(client):
    store = client.store()
    store["k"] = np.int32([1])
    assert store.add("k", torch.tensor([2.0])).dtype == np.int32
    with pytest.raises(tb.Invalid, match=r"0.5 does not fit int32"):
        store.add("k", np.array([0.5]))
    assert store["k"] == 3


REAL = st.one_of(
    arrays.boolean_dtypes(), arrays.integer_dtypes(), arrays.unsigned_integer_dtypes(), arrays.floating_dtypes()
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(arrays.arrays(REAL, ()), REAL)
def test_a_number_is_kept_or_rounded_exactly_when_it_can_be(array, dtype):
    value = array.item()
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            fits = not math.isfinite(value) or np.isfinite(array.astype(dtype))
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = math.isfinite(value) and fractions.Fraction(value).denominator == 1 and least <= value <= most
    try:
        out = numbers.fit(array, NAMES[array.dtype], NAMES[dtype])
    except tb.Invalid:
        assert not fits
    else:
        assert fits and out.dtype == dtype and (dtype.kind == "f" or out.item() == value)
    for scalar in value, array[()]:
        least, most = numbers.sure_fits(dtype).get(type(scalar), (1, 0))
        assert fits or not least <= scalar <= most
