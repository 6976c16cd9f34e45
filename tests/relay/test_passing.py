"""All but weights passes through a relay, with the broker's own guarantees."""

import json
import time
import urllib.request

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.protocol import revisions
from tensorbroker.server.auth import Keyring
from tests.helpers import PATIENCE, contents, in_thread, numbered, posix_only, start_script, until
from tests.peer import Peer
from tests.proxy import REPLIES, REQUESTS


def test_every_kind_of_request_passes(connect, relay):
    near, far, large = connect(), connect(relay.address), np.arange(3 << 20)
    replay = far.replay("t", capacity=100)
    replay.insert(numbered(0, 10))
    assert contents(replay) == contents(near.replay("t")) == list(range(10))
    far.queue("q", capacity=2).put(large)
    assert (far.queue("q").pop() == large).all()
    assert (far.store().add("n", 2), near.store()["n"]) == (2, 2)
    assert far.stats()["broker"]["pid"] == near.stats()["broker"]["pid"]
    with pytest.raises(tb.Invalid, match="no relay"):
        far.store().shared("live", like=large)


def test_a_killed_consumers_item_goes_to_another_without_waiting_for_its_lease(client, relay, namespace):
    script = """
        import sys, tensorbroker as tb
        with tb.connect(sys.argv[1], namespace=sys.argv[2]).queue("q").get() as item:
            print(item)
            input()
    """
    queue = client.queue("q", capacity=1)
    queue.put("work")
    with start_script(script, relay.address, namespace) as consumer:
        assert consumer.stdout.readline() == "work\n"
    assert queue.pop(timeout=20) == "work"


def test_writes_apply_once_when_the_upstream_link_is_cut(connect, proxy):
    with tb.serve(upstream=proxy.address) as relay, connect(relay.address) as client:
        for step in range(1, 9):
            proxy.cut_after(10 * step, REQUESTS if step % 2 else REPLIES)
            assert client.store().add("n", 1) == step
        assert proxy.connections > 3


def test_a_relay_that_is_killed_loses_nothing(connect, shared_broker, vacant_address):
    near, far = connect(), connect(vacant_address)
    held = near.queue("q", capacity=1)
    held.put(0)
    with tb.serve(bind=vacant_address, upstream=shared_broker.address) as relay:
        with far.queue("q").get():
            pass
        far.queue("q").put(1)
        blocked = in_thread(far.queue("q").put, 2)
        psutil.Process(relay.pid).kill()
    until(lambda: far._connector.connection.status.online is False)
    with tb.serve(bind=vacant_address, upstream=shared_broker.address):
        assert [held.pop(), held.pop(), blocked.result(PATIENCE), len(held)] == [1, 2, None, 0]


@pytest.mark.system
def test_a_relay_may_start_before_its_broker_and_outlive_it(connect, vacant_address):
    def diagnosis():
        with urllib.request.urlopen(f"{relay.http}/stats") as response:
            return [finding["code"] for finding in json.load(response)["diagnosis"]]

    with tb.serve(upstream=vacant_address) as relay, connect(relay.address) as client:
        subscriber, target = client.weights("w").subscribe(), np.zeros(1)
        for run in 1.0, 2.0:
            until(lambda: diagnosis() == ["upstream_unreachable"])
            with tb.serve(bind=vacant_address):
                assert client.weights("w").publish(np.full(1, run)) == 1
                assert (subscriber.load_into(target, wait=True), target[0], diagnosis()) == (1, run, [])


def test_keys_guard_both_sides_of_a_relay(connect, tmp_path):
    outer, inner = Keyring(tmp_path / "broker"), Keyring(tmp_path / "relay")
    outer.create()
    relay_key, actor_key = outer.add("relay"), inner.create()
    with (
        tb.serve(keys=outer.path) as broker,
        tb.serve(upstream=broker.address, upstream_key=relay_key, keys=inner.path) as relay,
    ):
        actor = connect(relay.address, key=actor_key)
        actor.weights("w").publish(np.ones(1 << 16))
        assert actor.weights("w").subscribe(push=True).latest().data.all()
        with pytest.raises(tb.Unauthorized, match="needs a key"):
            len(connect(relay.address).store())
        outer.revoke("relay")
        with pytest.raises(tb.Unauthorized, match=r"--upstream-key.*does not allow"):
            until(lambda: len(actor.store()))


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (b"junk", "protocol tag"),
        ({"op": "weights.fetch", "id": "one"}, "'id' must be int"),
        ({"op": "weights.fetch", "id": 1, "name": "w"}, "'min_version' must be int"),
        ({"op": "weights.fetch", "id": 1, "name": "w", "min_version": 1, "only": [1]}, "'only' must be a list of str"),
        ({"op": "more", "id": []}, "'id' must be int"),
        ({"op": "note", "release": 3}, "'release' must be a list"),
        ({"op": 3}, "'op' must be str"),
    ],
)
def test_a_bad_message_costs_only_its_sender(relay, namespace, message, complaint):
    with Peer(relay.address, namespace) as peer:
        assert peer.ask("store.len", name="s")["op"] == "rejoin"
        assert peer.greet()["relay"] == revisions.REVISION
        peer.send(message)
        assert complaint in peer.receive()["message"]
        assert peer.ask("store.len", name="s")["len"] == 0


@pytest.mark.parametrize("fields", [{"name": "w"}, {"min_version": 1}, {"name": "w", "min_version": 1, "only": 3}])
def test_a_bad_fetch_under_the_id_of_a_waiting_one_costs_only_its_sender(client, relay, namespace, fields):
    with Peer(relay.address, namespace) as peer:
        peer.greet()
        waiting = peer.post("weights.fetch", name="w", min_version=1, wait=True)
        peer.send({"op": "weights.fetch", "id": waiting, **fields})
        assert peer.receive()["error"] == "Invalid"
        client.weights("w").publish(1)
        assert peer.receive()["stamp"][1] == 1


@pytest.mark.system
def test_a_relay_takes_the_headers_that_its_broker_does(connect):
    keys = [f"{index:0200}" for index in range(Limits().header_bytes // 190)]
    with (
        tb.serve(limits={"header_bytes": 2 * Limits().header_bytes}) as broker,
        tb.serve(upstream=broker.address) as relay,
        connect(relay.address) as client,
    ):
        client.weights("w").publish({"a": 1})
        outcome = in_thread(client.weights("w")._call, "fetch", None, min_version=1, only=keys)
        assert outcome.result(PATIENCE).result["stamp"][1] == 1


@posix_only
@pytest.mark.system
@pytest.mark.parametrize("paused", ["broker", "relay"])
def test_a_pause_longer_than_the_lease_loses_nothing(connect, paused):
    with tb.serve(lease=0.6) as broker, tb.serve(upstream=broker.address) as relay, connect(relay.address) as client:
        subscriber, target = client.weights("w").subscribe(), np.zeros(1)
        assert client.store().add("n", 1) == 1
        link, process = client._connector.connection._io, psutil.Process({"broker": broker, "relay": relay}[paused].pid)
        process.suspend()
        try:
            adding = in_thread(client.store().add, "n", 1)
            until(lambda: link.status.silence(time.monotonic()) > 1.5)
        finally:
            process.resume()
        assert (adding.result(PATIENCE), client.store()["n"]) == (2, 2)
        with connect(broker.address) as learner:
            learner.weights("w").publish(np.ones(1))
        assert (until(lambda: subscriber.load_into(target)), target[0]) == (1, 1)


@pytest.mark.system
def test_a_key_revoked_at_a_relay_shuts_out_only_its_clients(connect, shared_broker, tmp_path):
    keyring = Keyring(tmp_path)
    kept_key, revoked_key = keyring.create(), keyring.add("actor")
    with tb.serve(upstream=shared_broker.address, keys=keyring.path) as relay:
        kept, revoked = (connect(relay.address, key=key) for key in (kept_key, revoked_key))
        subscriber, target = kept.weights("w").subscribe(push=True), np.zeros(1)
        assert len(revoked.store()) == 0
        keyring.revoke("actor")
        with pytest.raises(tb.Unauthorized):
            until(lambda: len(revoked.store()))
        connect().weights("w").publish(np.ones(1))
        assert (until(lambda: subscriber.load_into(target)), target[0]) == (1, 1)


def test_streams_updates_and_saved_tables_pass(connect, relay, tmp_path):
    far = connect(relay.address)
    replay = far.replay("t", capacity=100, length=2)
    replay.stream().extend({"n": np.arange(2), "text": ["a", "b"]})
    replay.update(replay.sample(1).step_ids, {"n": np.array([[7, 8]])})
    replay.save(tmp_path / "table")
    far.replay("loaded", capacity=10).load(tmp_path / "table")
    np.testing.assert_equal(connect().replay("loaded").sample(1).data, {"n": [[7, 8]], "text": [["a", "b"]]})
