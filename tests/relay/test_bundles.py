"""A relay joins the inserts and heartbeats of its slow clients into one message."""

import contextlib

import msgpack
import pytest

from tensorbroker.protocol import bundle
from tests.helpers import PATIENCE, contents, numbered, start_script, stats_of, until
from tests.peer import TAG, Peer
from tests.proxy import REPLIES, REQUESTS

PATIENT_RELAY = """
    import sys
    from tensorbroker.cli import main
    from tensorbroker.relay import proxy, uplink

    proxy._SLOW, uplink.LINGER = 0, float(sys.argv[2])
    main(["serve", "--bind", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0", "--upstream", sys.argv[1]])
"""


@contextlib.contextmanager
def relay_to(address, linger):
    """The address of a relay to which every client is slow."""
    with start_script(PATIENT_RELAY, address, linger, stderr=None) as process:
        yield process.stdout.readline().split(" on ")[1].split(",")[0]


def test_the_broker_reads_a_bundle_as_its_messages(shared_broker, namespace):
    with Peer(shared_broker.address, namespace) as peer:
        hellos = [(b"TV\x01" + name, {**peer.hello, "client": namespace + name.decode()}) for name in (b"a", b"b")]
        messages = [(via, {"op": "store.add", "id": 1, "name": "s", "key": "n", "amount": 1}) for via, _ in hellos]
        peer.send(bundle.pack([(via, TAG + msgpack.packb(header), []) for via, header in hellos + messages]))
        replies = [peer.socket.recv_multipart() for _ in range(4)]
    assert [via for via, _ in replies] == [via for via, _ in hellos] * 2
    sums = [msgpack.unpackb(msgpack.unpackb(head[3:])["sum"])[0] for _, head in replies[2:]]
    assert sums == [1, 2]


@pytest.mark.parametrize("listed", [7, [7], [[b"", b"", [7]]], [[b"", b"", []]] * 65], ids=lambda each: str(each)[:20])
def test_a_bad_bundle_is_refused_with_its_cause(shared_broker, namespace, listed):
    with Peer(shared_broker.address, namespace) as peer:
        peer.send(bundle.TAG + msgpack.packb(listed))
        assert "bundle" in peer.receive()["message"]
        assert peer.greet()["op"] == "welcome"


@pytest.mark.system
def test_inserts_wait_for_company_and_go_before_any_other_message(connect, shared_broker):
    table = connect().replay("t", capacity=100, like={"n": 0, "obs": numbered(0, 1)["obs"][0]})
    with relay_to(shared_broker.address, 10 * PATIENCE) as address:
        clients = [connect(address) for _ in range(3)]
        replays = [client.replay("t") for client in clients]
        assert [replay.settings["capacity"] for replay in replays] == [100] * 3
        for number, replay in enumerate(replays):
            replay.insert(numbered(number, number + 1))
        clients[0].store()["k"] = 1
        assert 0 in contents(table)
        until(lambda: len(clients[0].store()) and stats_of(table)["inserts"] == 3)
        assert sorted(contents(table)) == [0, 1, 2]


@pytest.mark.system
def test_bundled_inserts_apply_once_and_in_order_when_the_upstream_link_is_cut(connect, proxy):
    with relay_to(proxy.address, 0.01) as address:
        replays = [connect(address).replay("t", capacity=100) for _ in range(2)]
        for step in range(8):
            proxy.cut_after(40 * step, REQUESTS if step % 2 else REPLIES)
            for index, replay in enumerate(replays):
                replay.insert(numbered(2 * step + index, 2 * step + index + 1))
            for replay in replays:
                replay.flush()
        items = contents(replays[0])
    assert [[n for n in items if n % 2 == index] for index in range(2)] == [list(range(i, 16, 2)) for i in range(2)]
    assert proxy.connections > 3
