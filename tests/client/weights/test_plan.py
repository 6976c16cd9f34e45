"""A target that is loaded again and again is paired and checked once, and afresh after any change."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tensorbroker as tb
from tensorbroker.client.weights import load


def network():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    net.register_buffer("scratch", torch.zeros(2), persistent=False)
    return net


@pytest.fixture
def whole_loads(monkeypatch):
    made, make = [], load.Load
    monkeypatch.setattr(load, "Load", lambda *arguments: (made.append(1), make(*arguments))[1])
    return made


@pytest.fixture
def deliver(client):
    weights = client.weights("w")
    subscriber = weights.subscribe()

    def deliver(source, target, times=1, **options):
        for _ in range(times):
            weights.publish(source)
            subscriber.load_into(target, wait=True, **options)

    return deliver


def tied():
    net = network()
    net[2].weight = net[0].weight
    return net


@pytest.mark.parametrize("make", [network, tied, lambda: network().bfloat16(), lambda: network().double()])
def test_later_loads_follow_the_plan(deliver, whole_loads, make):
    target = {"actor": make(), "mean": [np.zeros(3)]}
    for version in range(5):
        deliver(source := {"actor": tied(), "mean": [np.full(3, float(version))]}, target)
        expected = source["actor"].to(target["actor"][0].weight.dtype).state_dict()
        torch.testing.assert_close(target["actor"].state_dict(), expected, rtol=0, atol=0)
        assert target["mean"][0].tolist() == [version] * 3
    assert len(whole_loads) == 2


def swap_layers(net):
    net[0], net[2] = net[2], net[0]


def count_load(net, _):
    net.scratch += 1


CHANGES = {
    "a new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(torch.zeros(4, 4))),
    "new data": lambda net: setattr(net[0].weight, "data", torch.zeros(4, 4)),
    "transposed data": lambda net: setattr(net[0].weight, "data", net[0].weight.data.T),
    "another dtype": lambda net: net.half(),
    "another shape": lambda net: setattr(net[0].bias, "data", net[0].bias.data.view(2, 2)),
    "freed memory": lambda net: setattr(net[0].weight, "data", torch.empty(0)),
    "a tie": lambda net: setattr(net[2], "weight", net[0].weight),
    "shared data": lambda net: setattr(net[2].weight, "data", net[0].weight.data),
    "swapped layers": swap_layers,
    "one more layer": lambda net: net.append(nn.Linear(1, 1)),
    "a lost bias": lambda net: setattr(net[0], "bias", None),
    "a buffer that now persists": lambda net: net.register_buffer("scratch", net.scratch),
    "a hook": lambda net: net.register_load_state_dict_post_hook(count_load),
    "a state of its own": lambda net: setattr(net[0], "_save_to_state_dict", lambda *_: None),
    "a parametrization": lambda net: nn.utils.parametrizations.weight_norm(net[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_fares_as_it_would_with_a_new_subscriber(client, deliver, change):
    planned, source = network(), network()
    deliver(network(), planned, times=3)
    fresh, outcomes = copy.deepcopy(planned), []
    for target, fill in (
        (planned, lambda: deliver(source, planned)),
        (fresh, lambda: client.weights("w").subscribe().load_into(fresh, wait=True)),
    ):
        CHANGES[change](target)
        try:
            fill()
            outcomes.append([tensor.tolist() for tensor in (*target.state_dict().values(), target.scratch)])
        except tb.Invalid as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


def test_arrays_that_have_changed_their_keys_or_flags_are_looked_at_again(deliver):
    source, target = {"a": np.zeros(2), "b": np.ones(2)}, {"a": np.empty(2), "b": np.empty(2)}
    deliver(source, target, times=3)
    deliver(source, swapped := dict(zip("ba", target.values(), strict=True)), times=3)
    assert (swapped["a"].tolist(), swapped["b"].tolist()) == ([0, 0], [1, 1])
    swapped["a"].flags.writeable = False
    with pytest.raises(tb.Invalid, match="'a' is read-only"):
        deliver({"a": np.ones(2), "b": np.zeros(2)}, swapped)
    assert swapped["b"].tolist() == [1, 1]


def test_a_plan_is_only_for_its_own_layout_and_strictness(deliver):
    source, target = {"a": np.ones(2), "extra": np.ones(1)}, {"a": np.zeros(2)}
    deliver(source, target, times=3, strict=False)
    with pytest.raises(tb.Invalid, match="the target lacks 'extra'"):
        deliver(source, target)
    deliver(source, target, times=3, strict=False)
    deliver({"extra": np.zeros(2), "a": np.full(2, 2.0)}, target, strict=False)
    assert target["a"].tolist() == [2, 2]


def test_values_that_must_be_converted_or_must_agree_are_checked_each_time(deliver):
    narrow, shared = np.zeros(1, np.int8), [np.zeros(2)] * 2
    deliver(np.array([5]), narrow, times=3)
    with pytest.raises(tb.Invalid, match="500"):
        deliver(np.array([500]), narrow)
    deliver([np.ones(2), np.ones(2)], shared, times=3)
    with pytest.raises(tb.Invalid, match="share memory"):
        deliver([np.ones(2), np.zeros(2)], shared)


def test_a_plan_keeps_nothing_of_its_target_alive(deliver):
    target = {"net": network(), "mean": np.zeros(2)}
    deliver(copy.deepcopy(target), target, times=3)
    watched = [weakref.ref(each) for each in (*target.values(), target["net"][0].weight)]
    del target
    gc.collect()
    assert [each() for each in watched] == [None] * 3
