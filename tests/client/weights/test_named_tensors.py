"""One whole version, a tensor at a time."""

import sys

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker._limits import CHUNK
from tensorbroker.wire import codec
from tests.helpers import PATIENCE, client_on_each_transport, in_thread, run_script, stats_of, until, until_waiting
from tests.proxy import REPLIES, Proxy

client = client_on_each_transport

LAYERS = 20  # These weigh more than the replies that a client may leave unconfirmed.


def layers(fill, count=LAYERS):
    return {f"layer{n}": np.full(CHUNK + 1 + n, fill + n, np.uint8) for n in range(count)}


def test_names_are_dotted_paths_and_tied_tensors_come_under_each(client):
    net = torch.nn.Sequential(torch.nn.Embedding(300, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 300))
    net[2].weight = net[0].weight
    rest = {"heads": [np.arange(3), np.zeros((0, 2))], "step": 5, "note": "é" * 300}
    weights = client.weights("w")
    weights.publish({"net": net.bfloat16(), **rest}, meta={"lr": np.ones(2)})
    subscriber = weights.subscribe()
    tensors = subscriber.named_tensors()
    assert (tensors.version, tensors.meta["lr"].tolist(), subscriber.version) == (1, [1, 1], None)
    wanted = {f"net.{key}": tensor for key, tensor in net.state_dict().items()}
    found = dict(tensors)
    assert codec.same(found, wanted | {"heads.0": np.arange(3), "heads.1": np.zeros((0, 2))})
    assert (found["net.2.weight"] is found["net.0.weight"], subscriber.version, list(tensors)) == (True, 1, [])
    until(lambda: stats_of(weights)["subscribers"] == 1)


def test_only_and_cast_hold_as_they_do_for_latest(connect, shm):
    weights = connect(shm=shm, numpy=True).weights("w")
    weights.publish({"a": {"w": torch.full((100_000,), 1.5)}, "b": torch.ones(100_000)}, cast="bfloat16")
    assert codec.same(dict(weights.subscribe(only="a").named_tensors()), {"a.w": np.full(100_000, 1.5, np.float32)})
    with pytest.raises(tb.Invalid, match=r"only= names \['c'\], but the weights have the keys \['a', 'b'\]"):
        weights.subscribe(only="c").named_tensors()


def test_it_waits_as_latest_does(client):
    weights = client.weights("w")
    weights.publish({"w": np.zeros(1)})
    with pytest.raises(tb.Timeout, match="is at version 1, not yet 2"):
        weights.subscribe().named_tensors(2, timeout=0.01)
    waiting = in_thread(weights.subscribe().named_tensors, min_version=2)
    until_waiting(weights)
    weights.publish({"w": np.ones(1)})
    assert dict(waiting.result(PATIENCE)) == {"w": 1}
    client.finish()
    with pytest.raises(tb.Finished):
        weights.subscribe().named_tensors(3)


def test_its_version_is_pinned_while_the_client_and_the_publisher_go_on(client):
    weights, store = client.weights("w"), client.store()
    weights.publish(layers(0), meta=np.arange(100_000))
    with weights.subscribe().named_tensors(timeout=0.5) as tensors:
        found = dict([next(tensors)])
        weights.publish(layers(100))
        store["other"] = np.ones(CHUNK // 8)
        assert (store["other"].all(), weights.subscribe().latest().version) == (True, 2)
        weights.delete()
        found |= tensors
    assert codec.same((found, tensors.meta), (layers(0), np.arange(100_000)))


def test_writing_to_a_tensor_changes_nothing_that_others_see(client):
    weights = client.weights("w")
    weights.publish(layers(0, 1))
    dict(weights.subscribe().named_tensors())["layer0"][:] = 9
    assert codec.same(dict(weights.subscribe().named_tensors()), layers(0, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="counts shared segments")
@pytest.mark.parametrize("relayed", [False, True], ids=["broker", "relay"])
@pytest.mark.system
def test_it_lets_go_when_it_is_closed_or_dropped_though_a_tensor_is_held(connect, shm, relayed):
    """A segment is used again only once nobody pins its version."""
    with tb.serve() as broker, tb.serve(upstream=broker.address) as relay:
        server = relay if relayed else broker
        weights, client = connect(broker.address).weights("w"), connect(server.address, shm=shm)
        subscriber, local, held = client.weights("w").subscribe(), connect(server.address).weights("w").subscribe(), []
        for version in range(1, 11):
            weights.publish(layers(version, 8))
            local.latest(version)
            tensors = subscriber.named_tensors(version)
            held.append(next(tensors)[1])
            tensors.close() if version % 2 else (tensors := None)
            until(lambda: not client._connector.connection._io.session.calls)
            client.stats()
        folder = local._state.connection._io.shm.mappings._folder
        assert sum(file.stat().st_size > CHUNK for file in folder.iterdir()) <= 4
        assert [tensor[-1] for tensor in held] == list(range(1, 11))


def test_closing_it_spares_the_rest_of_the_download(connect, proxy):
    client = connect(proxy.address, shm=False)
    connect().weights("w").publish(layers(0))
    tensors = client.weights("w").subscribe().named_tensors()
    next(tensors)
    tensors.close()
    until(lambda: not client._connector.connection._io.session.calls)
    assert len(client.store()) == 0
    assert (proxy.forwarded[REPLIES] < 8 * CHUNK, list(tensors)) == (True, [])


def test_it_goes_on_across_a_reconnection(connect, proxy):
    weights, client = connect().weights("w"), connect(proxy.address, shm=False)
    weights.publish(layers(0, 10))
    tensors = client.weights("w").subscribe().named_tensors()
    found = dict([next(tensors), next(tensors)])
    proxy.cut()
    assert codec.same(found | dict(tensors), layers(0, 10))


def test_a_version_that_is_lost_with_the_connection_is_never_passed_off_as_whole(connect, brisk_broker):
    with Proxy(brisk_broker.address) as proxy:
        weights, client = connect(brisk_broker.address).weights("w"), connect(proxy.address, shm=False)
        weights.publish(layers(0, 10))
        subscriber, queue = client.weights("w").subscribe(), client.queue("q", capacity=1)
        queue.put(1)
        tensors = subscriber.named_tensors()
        with queue.get():
            proxy.stall()
            weights.publish(layers(50, 10))
            connect(brisk_broker.address).queue("q").pop()  # The broker has taken back all that the client held.
            proxy.cut()
            proxy.resume()
        with pytest.raises(tb.Unavailable, match="version 1 of weights 'w' was lost with the connection"):
            for name, tensor in tensors:
                assert f"layer{tensor[0]}" == name
        with pytest.raises(tb.Error, match="interrupted"):
            next(tensors)
        assert (subscriber.version, codec.same(dict(subscriber.named_tensors()), layers(50, 10))) == (None, True)
        weights.delete()


def test_too_many_open_iterators_are_refused_at_once(connect):
    connect().weights("w").publish(layers(0, 6))
    subscriber = connect(shm=False).weights("w").subscribe()
    opened = [subscriber.named_tensors() for _ in range(8)]
    with pytest.raises(tb.LimitExceeded, match="8 iterators of named_tensors open"):
        subscriber.named_tensors()
    opened.pop().close()
    assert len(dict(subscriber.named_tensors())) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.system
def test_a_subscriber_never_holds_the_model(shared_broker, connect, namespace, shm):
    connect().weights("w").publish({f"layer{n}": np.full(20_000_000, n, np.uint8) for n in range(15)})
    source = """
        import sys, tensorbroker as tb
        from tests.helpers import peak_memory as peak
        client = tb.connect(sys.argv[1], namespace=sys.argv[2], shm=sys.argv[3] == "True")
        client.stats()
        before = peak()
        assert [tensor.max() for _, tensor in client.weights("w").subscribe().named_tensors()] == list(range(15))
        print(peak() - before)
    """
    assert int(run_script(source, shared_broker.address, namespace, shm).stdout) < 20e6 + 64e6
