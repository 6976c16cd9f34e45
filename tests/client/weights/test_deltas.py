"""With `delta=True` only the changes travel, and every version is still exactly its source."""

import copy
import threading

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.client.weights import load
from tensorbroker.wire import codec, delta
from tests.helpers import PATIENCE, in_thread, run_script, start_script, stats_of, until
from tests.models import LARGE, SMALL, follows, model, size_of, step
from tests.peer import NONE, Peer
from tests.proxy import REPLIES, REQUESTS

both_sizes = pytest.mark.parametrize("elements", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture
def weights(connect):
    return connect(shm=False).weights("w")


@pytest.fixture
def remote(connect, proxy):
    """The same weights, over a link that counts its bytes."""
    return connect(proxy.address, shm=False).weights("w")


def publish(weights, tree, **options):
    version = weights.publish(tree, delta=True, **options)
    weights.flush()
    return version


def share_of(proxy, direction, tree, action):
    """The bytes that cross the proxy during an action, which must be true, as a share of the model's."""
    before = proxy.forwarded[direction]
    assert action()
    return (proxy.forwarded[direction] - before) / size_of(tree)


@both_sizes
def test_only_the_changes_cross_either_link(remote, proxy, elements):
    tree, subscriber = model(elements), remote.subscribe(push=False)
    publish(remote, tree)
    assert follows(subscriber, tree)
    for _ in range(2):
        assert share_of(proxy, REQUESTS, tree, lambda: publish(remote, step(tree))) < 0.02
        assert share_of(proxy, REPLIES, tree, lambda: follows(subscriber, tree)) < 0.02
    stats = stats_of(remote)
    assert (stats["deltas"], stats["saved_bytes"] / size_of(tree)) == (2, pytest.approx(4, abs=0.1))


@pytest.mark.parametrize("push", [None, True, False])
def test_every_sort_of_subscriber_follows_a_publisher_on_the_brokers_host(connect, shm, push):
    weights, tree = connect().weights("w"), model(100_000)
    subscriber = connect(shm=shm).weights("w").subscribe(push=push)
    for _ in range(4):
        publish(weights, step(tree), meta={"step": tree["step"]})
        assert follows(subscriber, tree)
        assert subscriber.latest().meta == {"step": tree["step"]}
    stats = stats_of(weights)
    assert (stats["deltas"], round(stats["saved_bytes"] / size_of(tree))) == (3, 0 if shm else 3)


def test_tensors_with_ties_integers_and_a_cast_are_those_of_a_plain_publish(connect, weights):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Embedding(300, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 300))
    net[2].weight = net[0].weight
    plain, subscriber = connect().weights("plain"), weights.subscribe()
    for odd in 0.0, -0.0, float("nan"), float("inf"):
        with torch.no_grad():
            net(torch.arange(8))
            net[0].weight.add_(torch.randn(300, 64), alpha=1e-5)[0, 0] = odd
        version = publish(weights, net, cast="bfloat16")
        plain.publish(net, cast="bfloat16")
        state = subscriber.latest(version).data
        assert codec.same(state, plain.subscribe().latest(version).data)
        assert state["2.weight"] is state["0.weight"]
    assert stats_of(weights)["deltas"] == 3


def test_new_keys_and_shapes_travel_whole_beside_the_changes_of_the_rest(weights, remote, proxy):
    tree, subscriber = model(), remote.subscribe(push=False)
    subscriber.latest(publish(weights, tree))
    for change in {"head": np.ones(500)}, {"head": np.ones(600, np.int8), "note": "é" * 300}, {"bias": np.zeros(7)}, {}:
        source = change | step(tree) | change
        version = publish(weights, source)
        assert share_of(proxy, REPLIES, tree, lambda: codec.same(subscriber.latest(version).data, source)) < 0.05  # noqa: B023


def test_a_subscriber_to_some_keys_gets_only_their_changes(weights, remote, proxy):
    tree, subscriber, target = model(), remote.subscribe(only="b", push=False), {"w": np.zeros(SMALL, np.float16)}
    publish(weights, tree)
    subscriber.load_into(target, wait=True)
    tree["a"] = model(seed=1)["a"]
    publish(weights, step(tree))
    assert share_of(proxy, REPLIES, tree, lambda: subscriber.load_into(target, wait=True)) < 0.01
    assert codec.same(target, tree["b"])


def test_a_subscriber_takes_a_chain_where_that_is_smaller_and_else_the_whole(weights, remote, proxy):
    tree, subscriber = model(), remote.subscribe(push=False)
    for skipped, least, most in (3, 1, 1.1), (5, 0.04, 0.1), (70, 1, 1.1), (1, 0, 0.02):  # It is late at first.
        for _ in range(skipped):
            publish(weights, step(tree))
        assert least < share_of(proxy, REPLIES, tree, lambda: follows(subscriber, tree)) < most
    for _ in range(30):
        publish(weights, step(tree, 0.2))
    assert size_of(tree) < stats_of(weights)["bytes"] < 2.1 * size_of(tree)
    publish(weights, model(seed=1))
    assert stats_of(weights)["bytes"] < 1.1 * size_of(tree)


def test_a_target_that_the_user_has_changed_is_filled_whole_and_a_copy_is_never_patched(weights):
    tree, subscriber, target = model(), weights.subscribe(), model(seed=1)
    first = subscriber.latest(publish(weights, tree))
    subscriber.load_into(target)
    target["a"]["w"][:] = first.data["b"]["w"][:] = 0
    publish(weights, step(tree))
    assert (subscriber.load_into(target, wait=True), codec.same(target, tree)) == (2, True)
    assert codec.same(first.data["a"], model()["a"])


def test_the_clients_copy_is_patched_in_place_unless_a_thread_is_loading_it(weights, monkeypatch):
    tree, slow, quick, target = model(), weights.subscribe(push=False), weights.subscribe(push=False), model(seed=1)
    own = quick._state.subscription.copy
    quick.latest(publish(weights, tree))
    frames = own.version.tree.frames
    quick.latest(publish(weights, step(tree)))
    assert own.version.tree.frames is frames

    second, writing, go_on, write = copy.deepcopy(tree), threading.Event(), threading.Event(), load.write
    monkeypatch.setattr(load, "write", lambda *arguments: (writing.set(), go_on.wait(PATIENCE), write(*arguments)))
    loading = in_thread(slow.load_into, target)
    assert writing.wait(PATIENCE)
    assert codec.same(quick.latest(publish(weights, step(tree))).data, tree)
    go_on.set()
    assert (loading.result(PATIENCE), codec.same(target, second)) == (2, True)


def test_threads_that_wait_together_all_get_each_version(weights):
    tree, subscribers = model(), [weights.subscribe(push=False) for _ in range(4)]
    for version in range(1, 8):
        waits = [in_thread(subscriber.latest, version) for subscriber in subscribers]
        publish(weights, step(tree))
        assert all(codec.same(wait.result(PATIENCE).data, tree) for wait in waits)


def test_a_copy_that_has_gone_bad_is_replaced_by_the_whole_version(weights, caplog):
    tree, subscriber = model(), weights.subscribe(push=False)
    subscriber.latest(publish(weights, tree))
    np.frombuffer(subscriber._state.subscription.copy.version.tree.frames[-1], np.uint8)[-1] ^= 1
    publish(weights, step(tree))
    assert follows(subscriber, tree)
    assert "version 2 is fetched whole, since the result of a delta fails its checksum" in caplog.text


@both_sizes
def test_a_base_that_has_gone_bad_has_the_publisher_send_the_whole(weights, elements):
    tree = model(elements)
    publish(weights, tree)
    tree["b"]["w"].view(np.uint8)[-1] ^= 1
    base = weights._connector.connection.registry.kept["weights", "w"].uploader.base.tree
    np.frombuffer(base.frames[-1], np.uint8)[-1] ^= 1
    assert (publish(weights, step(tree)), stats_of(weights)["deltas"]) == (2, 0)
    assert follows(weights.subscribe(), tree)


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
def test_a_link_that_breaks_in_the_middle_of_a_delta_costs_only_that_delta(remote, proxy, direction):
    tree, subscriber = model(LARGE), remote.subscribe(push=False)
    subscriber.latest(publish(remote, tree))
    proxy.cut_after(50_000, direction)
    assert share_of(proxy, direction, tree, lambda: publish(remote, step(tree)) and follows(subscriber, tree)) < 0.03
    assert (proxy.connections, stats_of(remote)["publishes"]) == (2, 2)


def test_a_delta_is_made_against_what_was_sent_and_not_against_a_version_that_was_replaced(weights, remote, proxy):
    tree = model(LARGE)
    publish(remote, tree)
    uploader, release = remote._connector.connection.registry.kept["weights", "w"].uploader, threading.Event()
    shortened = uploader._shortened
    uploader._shortened = lambda call: release.wait(PATIENCE) and shortened(call)
    assert remote.publish(step(tree), delta=True) == 2
    until(lambda: uploader.in_flight)
    assert [remote.publish(step(tree), delta=True) for _ in range(2)] == [3, 4]
    assert share_of(proxy, REQUESTS, tree, lambda: not (release.set() or remote.flush())) < 0.04
    assert (stats_of(weights)["publishes"], stats_of(weights)["deltas"]) == (3, 2)
    assert follows(weights.subscribe(), tree)


@both_sizes
def test_two_publishers_take_turns(connect, weights, elements):
    other, subscriber = connect().weights("w"), weights.subscribe()
    trees = {weights: model(elements), other: model(elements, seed=1)}
    for turn in weights, other, weights, weights, other:
        version = publish(turn, step(trees[turn]))
        assert codec.same(subscriber.latest(version).data, trees[turn])
    assert (stats_of(weights)["version"], stats_of(weights)["deltas"]) == (5, 1)


def test_a_plain_publish_and_a_deletion_each_end_the_chain_and_free_the_base(weights):
    tree, subscriber = model(), weights.subscribe()
    uploader = weights._connector.connection.registry.kept["weights", "w"].uploader
    for interruption in lambda: weights.publish(tree), weights.delete:
        subscriber.latest(publish(weights, step(tree)))
        interruption()
        until(lambda: uploader.base is None)
        assert codec.same(subscriber.latest(publish(weights, step(tree))).data, tree)


def test_a_version_whose_weights_are_deleted_while_its_delta_is_made_never_arrives(connect, weights):
    tree, release = model(LARGE), threading.Event()
    publish(weights, tree)
    uploader = weights._connector.connection.registry.kept["weights", "w"].uploader
    encoded, encode = threading.Event(), uploader._encode
    uploader._encode = lambda call: (release.wait(PATIENCE), encode(call), encoded.set())
    weights.publish(step(tree), delta=True)
    until(lambda: uploader.in_flight)
    connect().weights("w").delete()
    with pytest.raises(tb.Finished, match="removed while this version was on its way"):
        weights.flush()
    release.set()
    assert encoded.wait(PATIENCE)
    assert (stats_of(weights), weights.publish(1)) == ({}, 1)


def test_a_model_that_changes_everywhere_is_sent_as_a_plain_publish_is(weights):
    for seed in range(3):
        publish(weights, model(seed=seed))
    assert (stats_of(weights)["deltas"], stats_of(weights)["saved_bytes"]) == (0, 0)


@pytest.mark.system
def test_an_exit_sends_the_last_delta(shared_broker, namespace, weights):
    source = """
        import sys, tensorbroker as tb
        from tests.models import LARGE, model, step
        weights, tree = tb.connect(sys.argv[1], namespace=sys.argv[2]).weights("w"), model(LARGE)
        weights.publish(tree, delta=True)
        weights.flush()
        for _ in range(2):
            weights.publish(step(tree), delta=True)
    """
    assert run_script(source, shared_broker.address, namespace).stderr == ""
    assert (stats_of(weights)["version"], stats_of(weights)["deltas"] > 0) == (3, True)
    assert follows(weights.subscribe(), step(step(model(LARGE))))


@pytest.mark.system
def test_a_publisher_that_is_killed_in_the_middle_of_a_delta_leaves_the_version_before(proxy, namespace, weights):
    source = """
        import sys, tensorbroker as tb
        from tests.models import LARGE, model, step
        weights, tree = tb.connect(sys.argv[1], namespace=sys.argv[2], shm=False).weights("w"), model(LARGE)
        for _ in sys.stdin:
            weights.publish(step(tree), delta=True)
    """
    with start_script(source, proxy.address, namespace) as publisher:
        print(file=publisher.stdin, flush=True)
        subscriber, tree = weights.subscribe(), step(model(LARGE))
        assert follows(subscriber, tree)
        proxy.rate = 1e9  # The proxy then reads a little at a time.
        proxy.stall_after(20_000)
        print(file=publisher.stdin, flush=True)
        until(lambda: proxy.held[REQUESTS])
    proxy.cut()
    assert (subscriber.latest().version, codec.same(subscriber.latest().data, tree)) == (1, True)
    publish(weights, step(tree))
    assert follows(subscriber, tree)


def _sound():
    values = [codec.Flat(tree, Limits()).snapshot() for tree in (model(), step(model()))]
    return bytearray(codec.copied(delta.encode(*values, Limits())).frames[0])


def _flipped():
    data = _sound()
    data[-20] ^= 1
    return data


def _of_a_terabyte():
    layout = codec.header.dumps((("leaf", 0), [("numpy", "|u1", (1 << 40,))]))
    return delta._assemble(layout, np.zeros(0), []).frames[0]


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (_flipped, "Invalid"),
        (lambda: _sound()[:-1], "Invalid"),
        (lambda: b"\x02" + _sound()[1:], "Invalid"),
        (_of_a_terabyte, "LimitExceeded"),
        (_sound, None),
    ],
)
def test_a_bad_delta_costs_only_its_sender(shared_broker, namespace, weights, make, error):
    publish(weights, model())
    before, data = weights._connector.connection.call({"op": "broker.stats"}).result["stats"], bytes(make())
    with Peer(shared_broker.address, namespace) as peer:
        peer.greet()
        base = peer.ask("weights.fetch", name="w", min_version=1, notice=True)["stamp"]
        manifest = [[codec.Flat(data, Limits()).data, len(data), None], NONE]
        assert peer.ask("weights.publish", data, name="w", base=base, values=manifest).get("error") == error
    assert codec.same(weights.subscribe().latest().data, model() if error else step(model()))
    assert not error or stats_of(weights)["bytes"] == before["namespaces"][namespace]["weights"]["w"]["bytes"]


@pytest.mark.system
def test_a_broker_that_queues_have_filled_still_takes_deltas(connect):
    with tb.serve(max_memory="60MB") as broker:
        client, tree = connect(broker.address, shm=False), model(LARGE)
        weights, queue = client.weights("w"), client.queue("q", capacity=1000)
        subscriber = weights.subscribe(push=False)
        subscriber.latest(publish(weights, tree))
        with pytest.raises(tb.Timeout):
            while True:
                queue.put(np.zeros(1 << 15), timeout=0)
        for _ in range(2):
            publish(weights, step(tree))
            assert follows(subscriber, tree)
        assert round(stats_of(weights)["saved_bytes"] / size_of(tree)) == 4
