"""Versions of many chunks: sent behind the learner, read at the subscriber's pace, and whole whoever dies."""

import sys
import weakref

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tensorbroker._limits import CHUNK
from tensorbroker.protocol.downloads import CHUNKS_IN_FLIGHT
from tests.helpers import PATIENCE, in_thread, run_script, stats_of, until
from tests.peer import NONE, Peer, layout
from tests.proxy import REPLIES, REQUESTS

SIZE = (CHUNKS_IN_FLIGHT + 2) * CHUNK


def model(fill):
    return np.full(SIZE, fill, np.uint8)


def _hold_uploads(client):
    """Has a client ignore the broker's calls for chunks, until the function that this returns is called."""
    link, held = client._connector.connection._io, []
    receive = link.session.receive
    link.session.receive = lambda *message: (
        held.append(message) if message[0].get("op") == "pull" else receive(*message)
    )

    def release():
        link.session.receive = receive
        for message in held:
            receive(*message)

    return lambda: link.post(release)


def test_publish_returns_before_the_upload_and_a_newer_version_replaces_one_that_waits(connect):
    learner, subscriber, source = connect(shm=False), connect().weights("w").subscribe(), model(0)
    weights, release = learner.weights("w"), _hold_uploads(learner)
    for version in 1, 2, 3:
        source[:] = version
        assert weights.publish(source) == version
    source[:] = 9
    assert learner.store().add("unblocked", 1) == 1
    assert stats_of(weights)["version"] == 0
    with pytest.raises(tb.Invalid, match="at version 3, and version 3 would not move it forward"):
        weights.publish(source, version=3)
    with pytest.raises(tb.Timeout, match="still on its way"):
        weights.flush(timeout=0)
    release()
    weights.flush()
    assert (subscriber.latest().data == 3).all()
    assert (subscriber.version, stats_of(weights)["publishes"]) == (3, 2)


def test_a_version_that_is_overtaken_on_its_way_never_replaces_the_newer(connect):
    slow, quick = connect(shm=False), connect().weights("w")
    release = _hold_uploads(slow)
    assert (slow.weights("w").publish(model(1)), quick.publish("newer")) == (1, 2)
    release()
    slow.weights("w").flush()
    assert quick.subscribe().latest().data == "newer"


def test_the_publishers_own_latest_and_finish_wait_for_the_upload(connect):
    learner, target = connect(shm=False), model(0)
    weights, subscriber = learner.weights("w"), connect().weights("w").subscribe()
    for version in 1, 2:
        assert weights.publish(model(version)) == weights.subscribe().latest().version
    subscriber.load_into(target, wait=True)
    waiting = in_thread(subscriber.load_into, target, wait=True)
    weights.publish(model(3))
    learner.finish()
    assert waiting.result(PATIENCE) == 3


def test_a_process_that_exits_sends_its_last_version_first(client, shared_broker, namespace):
    script = """
        import sys, numpy as np, tensorbroker as tb
        tb.connect(sys.argv[1], namespace=sys.argv[2], shm=False).weights("w").publish(np.ones(3 << 20))
    """
    run_script(script, shared_broker.address, namespace)
    assert client.weights("w").subscribe().latest(timeout=0).data.all()


def test_a_version_with_no_room_is_refused_at_once_and_a_lost_one_at_the_next_call(connect, proxy):
    with tb.serve(max_memory=SIZE - 1) as small, pytest.raises(tb.LimitExceeded, match="version 1 of weights 'w'"):
        connect(small.address, shm=False).weights("w").publish(model(1))
    learner = connect(proxy.address, shm=False, timeout=2)
    _hold_uploads(learner)
    learner.weights("w").publish(model(1))
    proxy.close()
    with pytest.raises(tb.Unavailable):
        learner.weights("w").flush()


def test_a_publisher_that_dies_halfway_leaves_the_last_whole_version(client, shared_broker, namespace):
    weights = client.weights("w")
    weights.publish(np.ones(3))
    held = client.stats()["broker"]["bytes"]
    with Peer(shared_broker.address, namespace) as peer:
        peer.greet()
        pull = peer.ask("weights.publish", name="w", deferred=True, values=[[layout("|u1", SIZE), SIZE, None], NONE])
        peer.send({"op": "chunk", "id": pull["id"]}, bytes(CHUNK))
        assert peer.receive()["op"] == "pull"
    until(lambda: client.stats()["broker"]["bytes"] <= held)
    assert weights.subscribe().latest().data.tolist() == [1, 1, 1]
    assert weights.publish(np.zeros(3)) == 2


def test_an_upload_that_is_cut_is_sent_again(connect, proxy):
    weights = connect(proxy.address, shm=False).weights("w")
    proxy.cut_after(SIZE // 2, REQUESTS)
    assert weights.publish(model(5)) == 1
    assert (connect().weights("w").subscribe().latest().data == 5).all()
    assert proxy.connections > 1


def test_a_subscriber_that_stops_halfway_is_sent_no_more_and_blocks_no_one(client, shared_broker, namespace):
    weights = client.weights("w")
    weights.publish(model(1))
    with Peer(shared_broker.address, namespace) as peer:
        peer.greet()
        assert peer.ask("weights.fetch", name="w", min_version=1, wait=True)["paced"]
        assert [peer.receive()["op"] for _ in range(CHUNKS_IN_FLIGHT - 1)] == ["chunk"] * (CHUNKS_IN_FLIGHT - 1)
        assert peer.ask("store.len", name="s")["len"] == 0
        weights.publish(model(2))
        assert (weights.subscribe().latest().data == 2).all()


def test_a_slow_subscriber_finishes_the_version_that_it_began(connect, proxy):
    weights, subscriber, target = connect().weights("w"), connect(proxy.address, shm=False).weights("w"), model(0)
    subscriber = subscriber.subscribe()
    weights.publish(model(1))
    subscriber.load_into(target, wait=True)
    proxy.stall(REPLIES)
    weights.publish(model(2))
    loading = in_thread(subscriber.load_into, target, wait=True)
    until(lambda: stats_of(weights)["fetches"] == 2)
    for version in range(3, 6):
        weights.publish(model(version))
    proxy.resume()
    assert (loading.result(PATIENCE), target.min(), target.max()) == (2, 2, 2)


def test_a_subscriber_lets_go_of_one_version_before_it_takes_in_the_next(connect, proxy):
    weights, client, target = connect().weights("w"), connect(proxy.address, shm=False), model(0)
    subscriber, link = client.weights("w").subscribe(), client._connector.connection._io
    weights.publish(model(1))
    subscriber.load_into(target, wait=True)
    link.post(link.sub_socket.disconnect)  # so that no notice warns it
    old, receive, lingered = weakref.ref(subscriber._state.subscription.held.tree), link.session.receive, []

    def spy(header, *rest):
        if header.get("op") == "chunk":
            lingered.append(old() is not None)
        receive(header, *rest)

    link.session.receive = spy
    loading = in_thread(subscriber.load_into, target, wait=True)
    weights.publish(model(2))
    assert (loading.result(PATIENCE), set(lingered)) == (2, {False})


@pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")
def test_the_brokers_host_maps_one_segment_of_a_version_that_came_by_socket(connect):
    connect(shm=False).weights("w").publish(model(7))
    subscribers = [connect().weights("w").subscribe() for _ in range(3)]
    loads = [in_thread(subscriber.latest) for subscriber in subscribers]
    assert all((load.result(PATIENCE).data == 7).all() for load in loads)
    (segment,) = {subscriber._state.subscription.held.tree.segment for subscriber in subscribers}
    assert segment is not None
    assert (connect(shm=False).weights("w").subscribe().latest().data == 7).all()


def test_a_learner_that_resumes_from_an_old_checkpoint_is_followed(connect):
    subscriber, target = connect().weights("w").subscribe(), np.zeros(1)
    with connect() as first:
        for step in range(1, 6):
            first.weights("w").publish(np.full(1, float(step)))
    assert subscriber.load_into(target, wait=True) == 5
    resumed = connect().weights("w")
    with pytest.raises(tb.Invalid, match="version 2 would not move it forward"):
        resumed.publish(np.full(1, 2.0), version=2)
    assert (resumed.publish(np.full(1, 2.0)), subscriber.load_into(target, wait=True), target) == (6, 6, 2)


@pytest.mark.system
def test_gigabytes_cost_a_subscriber_one_copy_and_the_broker_two(connect, broker, namespace):
    script = """
        import resource, sys, numpy as np, tensorbroker as tb
        client, target = tb.connect(sys.argv[1], namespace=sys.argv[2], shm=False), np.ones(1100 << 18, np.float32)
        subscriber, before = client.weights("w").subscribe(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for version in 1, 2, 3:
            assert subscriber.load_into(target, wait=True) == version == target.min() == target.max()
            client.store()[str(version)] = "loaded"
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / target.nbytes)
    """
    learner, source = connect(broker.address, shm=False), np.empty(1100 << 18, np.float32)
    actor = in_thread(run_script, script, broker.address, namespace)
    for version in 1, 2, 3:
        source[:] = version
        learner.weights("w").publish(source)
        learner.store().wait(str(version), timeout=PATIENCE)
    assert float(actor.result(PATIENCE).stdout) < 1.15
    assert psutil.Process(broker.pid).memory_info().rss < 2.3 * source.nbytes
