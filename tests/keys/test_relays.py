"""Behind a relay, a client has only the rights that both keys give. The other modules try relays with full keys."""

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.net.transport import VIA
from tensorbroker.protocol import bundle
from tests.helpers import until
from tests.keys.helpers import Entrance, is_refused
from tests.peer import NONE, TAG, Peer


@pytest.mark.system
@pytest.mark.parametrize("has_keys", [True, False])
def test_a_relays_own_scope_holds_for_all_its_clients_and_follows_its_entry(
    connect, entrances, direct, owner, namespace, has_keys
):
    keyring, relay_key = entrances("relay").keyring, direct.add("ours-*", read_only=True)
    options = {"upstream": direct.address, "upstream_key": direct.key(relay_key), "keys": has_keys and keyring.path}
    with tb.serve(**{name: value for name, value in options.items() if value}) as server:
        relay, key = Entrance(server.address, keyring), "full" if has_keys else None
        client, large = connect(relay, key), np.arange(1 << 18)
        owner.weights("w").publish(large)
        subscriber = client.weights("w").subscribe(push=True)
        assert (subscriber.latest().data == large).all()
        with pytest.raises(tb.Unauthorized, match=f"key '{relay_key}' is read-only"):
            client.store()["k"] = 1
        with pytest.raises(tb.Unauthorized, match=f"key '{relay_key}' is only for"):
            len(connect(relay, key, namespace="theirs-1").store())
        if has_keys:
            assert connect(relay, "theirs").stats()["namespaces"] == {}
            assert is_refused(connect(relay, "theirs").weights("w").subscribe().latest)  # The relay holds a copy.
        direct.rescope(relay_key, namespaces=("theirs-*",), read_only=False)
        until(lambda: is_refused(len, client.store()))
        assert is_refused(connect(relay, key).weights("w").subscribe().latest)
        assert connect(relay, key, namespace="theirs-relayed").store().add(namespace) == 1


@pytest.mark.system
def test_a_relay_with_keys_confines_its_clients_at_a_broker_without(connect, entrances, shared_broker, namespace):
    keyring = entrances("relay").keyring
    with tb.serve(upstream=shared_broker.address, keys=keyring.path) as server:
        relay = Entrance(server.address, keyring)
        connect(relay, "ours").store()["k"] = 1
        assert [is_refused(connect(relay, key).reset) for key in ("reader", "theirs")] == [True, True]
        clients = connect(relay, "ours").stats(namespace=namespace)["clients"]
        assert {client["key"] for client in clients} == {"ours", "reader", "theirs"}
        connect(relay, "full").reset()


def test_a_bundle_has_the_rights_of_the_connection_that_it_came_over(direct, namespace):
    with Peer(direct.address, namespace, **direct.security("reader")) as peer:
        write = {"op": "store.set", "id": 1, "name": "s", "keys": ["k"], "values": [NONE]}
        peer.send(bundle.pack([(VIA + b"1", TAG + msgpack.packb(header), []) for header in (peer.hello, write)]))
        welcome, reply = (msgpack.unpackb(peer.socket.recv_multipart()[1][len(TAG) :]) for _ in range(2))
    assert (welcome["op"], reply["error"]) == ("welcome", "Unauthorized")
