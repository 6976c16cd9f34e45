"""What cannot be sent raises `tb.Invalid` with its path, on every path, and the remedy that it gives works."""

import numpy as np
import pytest
import torch
from torch import nn

import tensorbroker as tb

pytestmark = pytest.mark.filterwarnings("ignore")

EYE = torch.eye(2)
REMEDIES = {
    "sparse": (EYE.to_sparse, "to_dense()", lambda each: each.to_dense()),
    "compressed": (EYE.to_sparse_csr, "to_dense()", lambda each: each.to_dense()),
    "nested": (
        lambda: torch.nested.nested_tensor(list(EYE)),
        "list(tensor.unbind())",
        lambda each: list(each.unbind()),
    ),
    "jagged": (
        lambda: torch.nested.nested_tensor(list(EYE), layout=torch.jagged),
        "list(tensor.unbind())",
        lambda each: list(each.unbind()),
    ),
    "quantized": (lambda: torch.quantize_per_tensor(EYE, 1, 0, torch.qint8), "dequantize()", torch.dequantize),
    "uninitialized": (nn.UninitializedParameter, "run one batch", lambda _: EYE),
    "meta": (lambda: EYE.to("meta"), "real device", lambda _: EYE),
    "structured": (
        lambda: np.zeros(2, [("a", "f4")]),
        "{name: array[name] for name in array.dtype.names}",
        lambda array: {name: array[name] for name in array.dtype.names},
    ),
    "time": (lambda: np.zeros(2, "M8[s]"), "astype('int64')", lambda each: each.astype("int64")),
}


def writes(client):
    queue = client.queue("q", capacity=8)
    return {
        "put": queue.put,
        "background put": lambda tree: queue.put(tree, wait=False),
        "store": lambda tree: client.store().set_many({"k": tree}),
        "publish": client.weights("w").publish,
        "cast": lambda tree: client.weights("w").publish(tree, cast="float16"),
        "insert": client.replay("t", capacity=8).insert,
        "add": client.replay("steps", capacity=8).stream().add,
        "like": lambda tree: client.replay("like", capacity=8, like=tree),
        "nstep": lambda tree: tb.NStep().add(tree, 0, 0.0, tree, False, False),
    }


@pytest.mark.parametrize("kind", REMEDIES)
def test_a_leaf_is_refused_with_a_remedy_that_works(client, kind):
    make, remedy, follow = REMEDIES[kind]
    for route, write in writes(client).items():
        with pytest.raises(tb.Invalid) as refusal:
            write({"odd": make()})
        assert "odd" in str(refusal.value) and remedy in str(refusal.value), route
        write({"odd": follow(make())})


@pytest.mark.parametrize("kind", REMEDIES)
def test_nor_does_a_table_that_has_its_fields_raise_another_librarys_error(client, kind):
    make = REMEDIES[kind][0]
    replay = client.replay("t", capacity=8, alpha=1, like={"x": np.zeros(2), "r": np.zeros(1)}, ragged="r")
    good = {"x": np.zeros((2, 2)), "r": [[1], [2]]}
    for odd in {"x": make()}, {"x": [make()] * 2}, {"r": make()}, {"r": [make()] * 2}:
        with pytest.raises(tb.Invalid, match=f"^'{next(iter(odd))}"):
            replay.insert(good | odd)
    with pytest.raises(tb.Invalid, match=r"^priorities"):
        replay.insert(good, make())
    with pytest.raises(tb.Invalid):
        client.store().add("k", make())


def test_a_module_in_a_queue_is_sent_as_its_state(client):
    with pytest.raises(tb.Invalid, match=r"'net': a Linear .* state_dict\(\)"):
        client.queue("q", capacity=1).put({"net": nn.Linear(1, 1)})


def test_a_lazy_module_is_published_once_it_has_run(client):
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(tb.Invalid, match=r"'0.weight': .*run one batch"):
        client.weights("w").publish(model)
    model(torch.ones(3))
    assert client.weights("w").publish(model) == 1


@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), lambda: nn.LSTM(2, 2)])
def test_a_quantized_module_is_neither_source_nor_target(client, make):
    model, weights = nn.Sequential(make()), client.weights("w")
    quantized = torch.ao.quantization.quantize_dynamic(model)
    for source in quantized, quantized.state_dict():
        with pytest.raises(tb.Invalid, match=r"^'0\..*publish the model before it is quantized"):
            weights.publish(source)
    weights.publish(model)
    for strict in True, False:
        with pytest.raises(tb.Invalid, match="load into a float model, and quantize a copy"):
            weights.subscribe().load_into(quantized, wait=True, strict=strict)


def test_a_sparse_buffer_can_be_kept_out_of_a_modules_state(client):
    model = nn.Linear(2, 2)
    model.register_buffer("graph", EYE.to_sparse())
    with pytest.raises(tb.Invalid, match=r"^'graph': .*persistent=False"):
        client.weights("w").publish(model)
    model.register_buffer("graph", EYE.to_sparse(), persistent=False)
    client.weights("w").publish(model)
    assert client.weights("w").subscribe().load_into(model, wait=True) == 1
