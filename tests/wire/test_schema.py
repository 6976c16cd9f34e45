"""A table's fields."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.wire import codec, inference


def infer(tree, axes=0):
    return inference.infer(tree, Limits(), axes=axes)


def test_one_item_and_a_batch_of_them_give_the_same_fields():
    item = {"obs": [np.zeros((2, 3), np.uint8)], "reward": np.float32(0), "done": False, "value": 0.0}
    batch = {"obs": [np.zeros((5, 2, 3), np.uint8)], "reward": np.zeros(5, "f4"), "done": np.zeros(5, bool)}
    fields = {"done": "bool ()", "obs.0": "uint8 (2, 3)", "reward": "float32 ()", "value": "float64 ()"}
    assert infer(item).describe() == infer({**batch, "value": np.zeros(5)}, axes=1).describe() == fields
    assert infer(item).item_bytes == 19


def test_columns_follow_their_paths_whatever_the_order_of_the_keys():
    batch = {"z": np.full(1, 1), 3: {"b": np.full(1, 2), "a": np.full(1, 3)}}
    shuffled = {3: {"a": batch[3]["a"], "b": batch[3]["b"]}, "z": batch["z"]}
    _, columns = infer(batch, axes=1).take(shuffled)
    assert infer(shuffled, axes=1).build(columns, codec.as_sent) == batch


def test_a_tensor_fits_a_field_that_an_array_made():
    (count,), (column,) = infer(np.zeros(2, np.float32)).take(torch.ones(3, 2))
    assert (count, column.tolist()) == (3, [[1, 1]] * 3)


def test_bfloat16_is_not_taken_for_the_integers_that_hold_its_bits():
    _, (column,) = infer(torch.zeros((), dtype=torch.bfloat16)).take(np.ones(1, np.int16))
    assert torch.from_numpy(column).view(torch.bfloat16).tolist() == [1]


def test_a_nested_mismatch_is_named_by_its_whole_path():
    with pytest.raises(tb.Invalid, match=r"'state\.1' has items of shape \(3,\)"):
        infer({"state": (np.zeros(2), np.zeros(2))}).take({"state": (np.zeros((1, 2)), np.zeros((1, 3)))})


@pytest.mark.parametrize("item", [{}, None, {"a": None}, {"a": Ellipsis}], ids=repr)
def test_an_item_must_be_made_of_arrays(item):
    with pytest.raises(tb.Invalid):
        infer(item)
