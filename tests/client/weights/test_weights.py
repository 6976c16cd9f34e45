"""Publishing, versions, and `latest`."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, in_thread, stats_of, until_waiting


def test_versions_count_on_from_the_brokers_newest(connect):
    first, second = connect().weights("w"), connect().weights("w")
    versions = [first.publish(0), second.publish(0), first.publish(0, version=10), second.publish(0)]
    assert versions == [1, 2, 10, 11]


@pytest.mark.parametrize("version", [5, 4, 0, -1, 1.5, "6"])
def test_a_version_that_does_not_move_forward_is_refused(client, version):
    weights = client.weights("w")
    weights.publish("kept", version=5)
    with pytest.raises(tb.Invalid, match="version"):
        weights.publish("refused", version=version)
    assert weights.subscribe().latest().data == "kept"


def test_latest_has_the_version_the_data_and_the_meta(client):
    weights = client.weights("w")
    subscriber = weights.subscribe()
    assert subscriber.version is None
    weights.publish({"a": np.arange(3), "b": torch.ones(2)}, version=7, meta={"step": 3, "mean": np.ones(1)})
    latest = subscriber.latest()
    assert (latest.version, subscriber.version) == (7, 7)
    assert repr(latest.data) == repr({"a": np.arange(3), "b": torch.ones(2)})
    assert repr(latest.meta) == repr({"step": 3, "mean": np.ones(1)})
    weights.publish(0)
    assert subscriber.latest().meta is None


def test_a_numpy_client_reads_a_module_as_arrays(connect):
    module = torch.nn.Linear(2, 2)
    connect().weights("w").publish(module)
    data = connect(numpy=True).weights("w").subscribe().latest().data
    assert type(data["weight"]) is np.ndarray
    assert data["weight"].tolist() == module.weight.tolist()


def test_latest_waits_for_min_version(client):
    weights = client.weights("w")
    second, third = in_thread(weights.subscribe().latest, 2), in_thread(weights.subscribe().latest, min_version=3)
    until_waiting(weights, 2)
    weights.publish("one")
    weights.publish("two")
    assert second.result(PATIENCE).data == "two"
    assert stats_of(weights)["waiting"] == 1
    weights.publish("nine", version=9)
    assert third.result(PATIENCE).version == 9


def test_a_wait_for_weights_times_out_and_says_why(client):
    client.stats()
    weights = client.weights("w")
    subscriber, target = weights.subscribe(), np.zeros(1)
    with pytest.raises(tb.Timeout, match="nobody has published weights 'w'"):
        subscriber.latest(timeout=0)
    weights.publish(np.ones(1))
    assert subscriber.load_into(target, wait=True, timeout=0) == 1
    with pytest.raises(tb.Timeout, match="at version 1, not yet 2"):
        subscriber.load_into(target, wait=True, timeout=0.01)


def test_only_takes_those_top_level_keys(client):
    weights = client.weights("w")
    weights.publish({"actor": 1, "critic": 2, "encoder": 3})
    assert weights.subscribe(only=("encoder", "actor")).latest().data == {"encoder": 3, "actor": 1}
    with pytest.raises(tb.Invalid, match=r"'policy'.*'actor', 'critic', 'encoder'"):
        weights.subscribe(only=("policy",)).latest()


@pytest.mark.parametrize("options", [{"only": ()}, {"push": "yes"}], ids=str)
def test_senseless_subscriptions_are_refused(client, options):
    with pytest.raises(tb.Invalid, match=next(iter(options))):
        client.weights("w").subscribe(**options)


def test_what_would_need_pickling_is_refused_and_uses_no_version(client):
    weights = client.weights("w")
    with pytest.raises(tb.Invalid, match=r"'a\.0'.*pickled"):
        weights.publish({"a": [object()]})
    with pytest.raises(tb.Invalid, match="pickled"):
        weights.publish(1, meta={1, 2})
    assert weights.publish(1) == 1


@pytest.mark.parametrize("size", [10, 300_000, 2_500_000])
@pytest.mark.parametrize("push", [True, False])
def test_versions_are_copies_that_nobody_else_can_change(connect, shm, push, size):
    weights, subscriber = connect(shm=shm).weights("w"), connect(shm=shm).weights("w").subscribe(push=push)
    source = np.arange(size, dtype=np.float32)
    weights.publish(source, meta=source[::2])
    source[:] = -1
    first, second = subscriber.latest(), subscriber.latest()
    first.data[:] = first.meta[:] = -2
    third = subscriber.latest()
    weights.publish(source)
    assert subscriber.latest(2).data[-1] == -1
    for version in second, third:
        assert np.array_equal(version.data, np.arange(size))
        assert np.array_equal(version.meta, np.arange(0, size, 2))


def test_tied_weights_are_sent_once(client):
    weights, table = client.weights("w"), torch.ones(100_000)
    weights.publish({"embedding": table, "head": table.detach()})
    assert stats_of(weights)["bytes"] < 1.1 * table.nbytes
    assert weights.subscribe().latest().data["head"].sum() == 100_000


@pytest.mark.parametrize("how", ["reset", "delete"])
def test_versions_that_start_again_reach_a_target_that_was_ahead(connect, how):
    learner, target = connect(), np.zeros(1)
    weights, subscriber = learner.weights("w"), connect().weights("w").subscribe(push=True)
    weights.publish(np.ones(1), version=50)
    assert subscriber.load_into(target, wait=True) == 50
    learner.reset() if how == "reset" else weights.delete()
    weights.publish(np.full(1, 2.0))
    assert (subscriber.load_into(target, wait=True), target) == (1, 2)


@pytest.mark.parametrize("how", ["reset", "delete"])
def test_weights_that_this_client_removed_are_not_loaded_from_its_cache(client, how):
    weights = client.weights("w")
    subscriber = weights.subscribe(push=True)
    weights.publish(np.ones(1))
    assert subscriber.load_into(np.zeros(1), wait=True) == 1
    client.reset() if how == "reset" else weights.delete()
    assert subscriber.load_into(np.zeros(1)) is None
