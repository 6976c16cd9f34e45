"""`cast=` and `only=` send fewer bytes."""

import numpy as np
import pytest
import torch

from tests.helpers import in_child, posix_only, stats_of
from tests.proxy import REPLIES


def _network():
    return torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300))


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16])
def test_a_cast_halves_the_floats_and_loads_into_the_targets_dtypes(connect, shm, cast):
    weights, source = connect(shm=shm).weights("w"), _network()
    source[1].num_batches_tracked += (1 << 40) + 1
    weights.publish(source, cast=cast)
    assert stats_of(weights)["bytes"] < 0.51 * 4 * 300 * 305 + 2000
    for dtype in torch.float32, torch.float64, torch.bfloat16, torch.float16:
        target = _network().to(dtype)
        assert weights.subscribe().load_into(target) == 1
        assert target[0].weight.dtype == dtype
        assert torch.equal(target[0].weight, source[0].weight.to(cast).to(dtype))
        assert target[1].num_batches_tracked == (1 << 40) + 1
    assert weights.subscribe().latest().data["0.weight"].dtype == cast


def test_numpy_floats_are_cast_and_nothing_else_is(client):
    source = {"wide": np.array([[1.001, 3.0], [4.0, 5.0]]).T, "one": np.array(1.001, np.float32), "rate": 1.001}
    source |= {"half": np.float16([1.001]), "count": np.array([257]), "phase": np.array([1.001j]), "none": np.zeros(0)}
    weights = client.weights("w")
    weights.publish(source, cast="bfloat16", meta=np.array([1.001]))
    target = {key: np.zeros_like(leaf) if key != "rate" else 0.0 for key, leaf in source.items()}
    weights.subscribe().load_into(target)
    latest = weights.subscribe().latest()
    for found in target, latest.data:
        assert (found["wide"].tolist(), found["one"]) == ([[1.0, 4.0], [3.0, 5.0]], 1.0)
        assert all(found[key] == source[key] for key in ("rate", "half", "count", "phase"))
    assert (latest.data["wide"].dtype, latest.meta) == (np.float32, 1.001)


@posix_only
def test_a_forked_child_casts_without_torchs_threads(client):
    weights, source = client.weights("w"), torch.ones(1 << 20) * 2  # large enough to start OpenMP

    def round_trip():
        target = torch.from_numpy(np.zeros(1 << 20, np.float32))
        weights.publish(source, cast="bfloat16")
        return weights.subscribe().load_into(target, wait=True), float(target[-1])

    assert in_child(round_trip) == (1, 2.0)


def test_a_fetch_carries_only_the_keys_asked_for(connect, proxy, shm):
    tied = torch.ones(50_000)
    connect(shm=shm).weights("w").publish({"critic": [np.ones(1 << 18), tied], "actor": {"in": tied, "out": tied}})
    subscriber = connect(proxy.address, shm=False).weights("w").subscribe(only=["actor"], push=False)
    assert subscriber.latest().data["actor"]["out"].all()
    assert 200_000 < proxy.forwarded[REPLIES] < 205_000


def test_a_push_carries_only_the_keys_asked_for(connect):
    weights, actor = connect().weights("w"), connect(shm=False).weights("w")
    subscribers = {key: actor.subscribe(only=[key], push=True) for key in "ab"}
    weights.publish({"a": np.ones(1000), "b": np.full(2000, 2.0), "c": np.ones(100_000)})
    for key, size in ("a", 1000), ("b", 2000):
        assert subscribers[key].load_into(target := np.zeros(size), wait=True) == 1
        assert (target[-1], subscribers[key]._state.subscription.held.tree.size) == (size / 1000, 8 * size)
    assert stats_of(weights)["fetches"] == 0
