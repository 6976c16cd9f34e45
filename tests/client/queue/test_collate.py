"""How a queue's items become one batch."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import stats_of
from tests.shm.helpers import LARGE, block, drain, mark_of


@pytest.fixture
def queue(connect, shm):
    return connect(shm=shm).queue("q", capacity=8, max_deliveries=2)


def batch_of(queue, items, **options):
    for item in items:
        queue.put(item)
    with queue.batches(len(items), **options) as batches:
        return next(batches)


def test_stack_adds_a_first_axis_and_keeps_kinds_and_dtypes(queue):
    items = [
        {"obs": block(n), "rest": (torch.full((2, 3), n, dtype=torch.bfloat16), [np.float32(n), np.empty((0, 2))])}
        for n in range(3)
    ]
    batch = batch_of(queue, items)
    tensor, [scalars, empty] = batch["rest"]
    assert (type(batch["obs"]), batch["obs"].dtype, list(map(mark_of, batch["obs"]))) == (np.ndarray, "i4", [0, 1, 2])
    assert (tensor.dtype, tensor.shape, tensor[:, 0, 0].tolist()) == (torch.bfloat16, (3, 2, 3), [0, 1, 2])
    assert (scalars.dtype, scalars.tolist(), empty.shape) == (np.float32, [0, 1, 2], (3, 0, 2))
    assert (type(batch["rest"]), type(batch["rest"][1])) == (tuple, list)


def test_stack_makes_arrays_of_numbers_and_lists_of_text(queue):
    batch = batch_of(queue, [(1, 0.5, True, "a", b"x"), (2, 1, False, None, b"\xff" * 300)])
    assert [(column.dtype.kind, column.tolist()) for column in batch[:3]] == [
        ("i", [1, 2]),
        ("f", [0.5, 1]),
        ("b", [True, False]),
    ]
    assert batch[3:] == (["a", None], [b"x", b"\xff" * 300])


def test_stack_matches_fields_by_key_whatever_their_order(queue):
    batch = batch_of(queue, [{"a": np.array([1]), "b": np.array([2])}, {"b": np.array([4]), "a": np.array([3])}])
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[1], [3]], [[2], [4]])


@pytest.mark.parametrize(
    "other",
    [np.zeros(3), {"x": 1}, 0.0, None],
    ids=["shape", "dict", "float", "None"],
)
def test_stack_refuses_items_that_differ_by_the_field_and_loses_none(queue, other):
    with pytest.raises(tb.Invalid, match=r"'obs'.*collate=\"list\""):
        batch_of(queue, [{"obs": np.zeros(2)}, {"obs": other}])
    assert len(drain(queue)) == 2


def test_list_passes_items_of_varying_shape(queue):
    batch = batch_of(queue, [block(1, 8), block(2), "end"], collate="list")
    assert [(mark_of(item), item.nbytes) for item in batch[:2]] == [(1, 8), (2, LARGE)]
    assert batch[2] == "end"


def test_a_function_is_given_the_list_of_items(queue):
    assert batch_of(queue, [np.arange(2), np.arange(3)], collate=np.concatenate).tolist() == [0, 1, 0, 1, 2]


def test_a_batch_that_always_fails_to_collate_is_dropped_after_max_deliveries(queue):
    queue.put(0)
    queue.put(4)
    with queue.batches(1, prefetch=0, collate=lambda items: 1 / items[0]) as batches:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                next(batches)
        assert next(batches) == 0.25
    assert stats_of(queue)["dropped"]["max_deliveries"] == 1
