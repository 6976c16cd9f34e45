"""`load_into`: modules and trees, filled in place and whole or not at all."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tensorbroker as tb


@pytest.fixture
def weights(client):
    return client.weights("w")


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def assert_same(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_module_is_filled_in_place_with_its_buffers(weights):
    source, target = network(), network()
    source(torch.randn(8, 3))
    addresses = [parameter.data_ptr() for parameter in target.parameters()]
    weights.publish(source)
    assert weights.subscribe().load_into(target) == 1
    assert_same(target, source)
    assert [parameter.data_ptr() for parameter in target.parameters()] == addresses
    assert target[0].weight.requires_grad


def test_each_target_is_loaded_once_for_each_version(weights):
    subscriber, first, second = weights.subscribe(), np.zeros(2), np.zeros(2)
    assert (subscriber.load_into(first), subscriber.version) == (None, None)
    weights.publish(np.ones(2))
    assert [subscriber.load_into(target) for target in (first, first, second, first, second)] == [
        1,
        None,
        1,
        None,
        None,
    ]
    weights.publish(np.ones(2))
    weights.publish(np.full(2, 3.0))
    assert (subscriber.load_into(first), subscriber.version) == (3, 3)
    assert (first.tolist(), second.tolist()) == ([3, 3], [1, 1])


def test_a_new_target_at_a_dead_ones_address_is_loaded(weights):
    weights.publish(np.ones(2))
    subscriber = weights.subscribe()
    assert [subscriber.load_into(np.zeros(2)) for _ in range(20)] == [1] * 20


def test_several_networks_are_one_version_however_the_dict_is_rebuilt(weights):
    sources, actor, critic = {"actor": network(), "critic": network(5)}, network(), network(5)
    weights.publish(sources)
    subscriber = weights.subscribe()
    assert [subscriber.load_into({"actor": actor, "critic": critic}) for _ in range(2)] == [1, None]
    assert_same(actor, sources["actor"])
    assert_same(critic, sources["critic"])


@pytest.mark.parametrize("wrapped", [False, True])
def test_only_one_network_loads_with_or_without_a_dict_around_it(weights, wrapped):
    source, target = network(), network()
    weights.publish({"actor": source, "critic": network(5)})
    weights.subscribe(only=("actor",)).load_into({"actor": target} if wrapped else target)
    assert_same(target, source)


def test_a_state_dict_and_a_module_are_interchangeable(weights):
    source, target = network(), network()
    weights.publish(source.state_dict())
    weights.subscribe().load_into(target)
    assert_same(target, source)
    arrays = {key: np.zeros_like(tensor.numpy()) for key, tensor in source.state_dict().items()}
    weights.subscribe().load_into(arrays)
    assert arrays["0.weight"].tolist() == source[0].weight.tolist()


def test_a_tree_of_awkward_arrays_is_filled(weights):
    grid, half = np.arange(6.0).reshape(2, 3), torch.tensor([1.5, 2.5], dtype=torch.bfloat16)
    weights.publish({"strided": grid, "turned": grid, "rest": [np.array(4), np.ones(0), half], "step": 9})
    backing, turned = np.zeros((2, 6)), torch.zeros(3, 2, dtype=torch.float64)
    rest = [np.array(0), np.ones(0), torch.zeros_like(half)]
    target = {"strided": backing[:, ::2], "turned": turned.T, "rest": rest, "step": 0}
    weights.subscribe().load_into(target)
    assert backing.tolist() == [[0, 0, 1, 0, 2, 0], [3, 0, 4, 0, 5, 0]]
    assert turned.T.tolist() == grid.tolist()
    assert (rest[0], rest[2].tolist(), target["step"]) == (4, [1.5, 2.5], 9)


def test_stepping_the_optimizer_right_after_publish_changes_nothing(connect, shm):
    source, target = nn.Linear(512, 512), nn.Linear(512, 512)
    before, weights = copy.deepcopy(source), connect(shm=shm).weights("w")
    weights.publish(source)
    with torch.no_grad():
        source.weight -= 1
    weights.subscribe().load_into(target)
    assert_same(target, before)


def test_autograd_notices_a_load_between_forward_and_backward(weights):
    target = nn.Linear(2, 1)
    loss = target(torch.ones(2, requires_grad=True)).sum()
    weights.publish(nn.Linear(2, 1))
    weights.subscribe().load_into(target)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_module_made_in_inference_mode_is_filled(weights):
    source = network()
    weights.publish(source)
    with torch.inference_mode():
        target = network()
        weights.subscribe().load_into(target)
    assert_same(target, source)


def test_extra_state_reaches_the_module(weights):
    class Counted(nn.Linear):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    source, target = Counted(1, 1), Counted(1, 1)
    source.count = 7
    weights.publish(source)
    weights.subscribe().load_into(target)
    assert (target.count, target.weight.item()) == (7, source.weight.item())


def test_compiled_modules_load_into_plain_ones_and_back(weights):
    plain, target = network(), network()
    source = copy.deepcopy(plain)
    source[2] = torch.compile(source[2], backend="eager")
    weights.publish(torch.compile(source, backend="eager"))
    assert weights.subscribe().latest().data.keys() == plain.state_dict().keys()
    weights.subscribe().load_into(torch.compile(target, backend="eager"))
    assert_same(target, plain)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_ddp_module_loads_into_a_plain_one(weights, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source, target = network(), network()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        weights.publish(nn.parallel.DistributedDataParallel(source))
    finally:
        torch.distributed.destroy_process_group()
    weights.subscribe().load_into(target)
    assert_same(target, source)


def test_a_users_own_layer_called_module_keeps_its_name(weights):
    weights.publish(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))
    assert list(weights.subscribe().latest().data) == ["module.weight"]


def with_integers():
    layer = nn.Linear(4, 2)
    layer.bias = nn.Parameter(torch.zeros(2, dtype=torch.int64), requires_grad=False)
    return layer


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (nn.Linear(4, 9), r"'2\.weight' is float32 \(2, 4\) in the weights, but float32 \(9, 4\) in the target"),
        (with_integers(), r"'2\.bias' is float32 .* but int64 .* does not fit"),
        (nn.Linear(4, 2, bias=False), r"the target lacks '2\.bias'"),
        (nn.Sequential(nn.Linear(4, 2)), r"the weights lack '2\.0\.weight'"),
    ],
    ids=["shape", "dtype", "unexpected", "missing"],
)
def test_a_mismatch_names_the_keys_and_leaves_the_target_untouched(weights, last, words):
    target = network()
    target[2] = last
    before, subscriber = copy.deepcopy(target), weights.subscribe()
    weights.publish(network())
    for _ in range(2):
        with pytest.raises(tb.Invalid, match=words):
            subscriber.load_into(target)
    assert_same(target, before)
    assert subscriber.version is None


def test_a_read_only_array_leaves_the_whole_target_untouched(weights):
    weights.publish([np.ones(2), np.ones(2)])
    target = [np.zeros(2), np.broadcast_to(0.0, 2)]
    with pytest.raises(tb.Invalid, match="'1' is read-only"):
        weights.subscribe().load_into(target)
    assert not target[0].any()


@pytest.mark.parametrize("target", [None, 3, {}, "policy"], ids=repr)
def test_a_target_must_hold_arrays(weights, target):
    with pytest.raises(tb.Invalid, match="target"):
        weights.subscribe().load_into(target)
