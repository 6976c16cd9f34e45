"""A broker with keys admits the clients on its allow list, on ROUTER and on PUB, and nobody else."""

import contextlib
import itertools
import json
import os
import pickle
import shutil
import stat
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import zmq
from click.testing import CliRunner
from zmq.utils.monitor import recv_monitor_message

import tensorbroker as tb
from tensorbroker.cli import main
from tensorbroker.config.options import configure
from tensorbroker.net import keys
from tensorbroker.net.keys import ClientKey, KeyPair
from tensorbroker.server.auth import Keyring
from tests.helpers import PATIENCE, contents, in_child, in_thread, numbered, posix_only, stats_of, until, until_waiting
from tests.peer import NONE, Peer, layout
from tests.proxy import REPLIES, Proxy

_names = (f"guest-{n}" for n in itertools.count())


@pytest.fixture(scope="module")
def keyring(tmp_path_factory):
    keyring = Keyring(tmp_path_factory.mktemp("keys"))
    keyring.create()
    return keyring


@pytest.fixture(scope="module")
def key(keyring):
    return keyring.path / "client.key"


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("locked") / "data"


@pytest.fixture(scope="module")
def locked(keyring, data_dir):
    with tb.serve(keys=keyring.path, data_dir=data_dir) as broker:
        yield broker


@pytest.fixture
def client(connect, locked, key):
    return connect(locked.address, key=key)


@pytest.fixture
def downstream(keyring):
    """The key of one more client, who was added to the running broker."""
    return keyring.add(next(_names))


@pytest.fixture
def unlisted(keyring, tmp_path):
    """A key that knows the broker's public one, which is no secret."""
    keys.write(tmp_path / "unlisted.key", "", **KeyPair.generate()._asdict(), broker=keyring.broker().public)
    return tmp_path / "unlisted.key"


@pytest.fixture
def foreign(tmp_path):
    return Keyring(tmp_path / "another broker").create()


@pytest.fixture
def peer(locked, key, namespace):
    with Peer(locked.address, namespace, **ClientKey.read(key).socket_options()) as peer:
        peer.welcome = peer.greet()
        yield peer


@pytest.fixture
def listen(peer):
    """Makes plain SUB sockets that ask for everything on the broker's PUB port."""
    context, sockets = zmq.Context(), []

    def listen(key):
        socket = context.socket(zmq.SUB)
        for option, value in (ClientKey.read(key).socket_options() if key else {}).items():
            setattr(socket, option, value)
        monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        monitor.rcvtimeo = 1000 * PATIENCE
        socket.subscribe(b"")
        socket.connect(f"tcp://127.0.0.1:{peer.welcome['pub']}")
        sockets.extend([socket, monitor])
        return socket, monitor

    yield listen
    for socket in sockets[::2]:
        socket.disable_monitor()
    context.destroy(linger=0)


def heard(socket):
    messages = []
    while socket.poll(0):
        messages += socket.recv_multipart()
    return b"".join(messages)


def publish_until_heard(weights, socket, word):
    until(lambda: weights.publish(word) and socket.poll(50) and word.encode() in heard(socket))


def is_refused(client):
    try:
        client.stats()
    except tb.Unauthorized:
        return True
    return False


def test_a_client_with_the_key_can_use_everything(connect, locked, key, shm):
    client, large = connect(locked.address, key=str(key), shm=shm), np.arange(700_000)
    replay, queue = client.replay("t", capacity=5), client.queue("q", capacity=1)
    replay.insert(numbered(0, 5))
    queue.put(large)
    assert (queue.pop() == large).all()
    assert contents(replay) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("wrong", "words"), [(None, "needs a key"), ("unlisted", "does not allow"), ("foreign", "not the one")]
)
def test_any_other_client_is_told_why_it_is_refused_and_changes_nothing(request, connect, locked, client, wrong, words):
    stranger = connect(locked.address, key=wrong and request.getfixturevalue(wrong), timeout=None)
    with pytest.raises(tb.Unauthorized, match=words):
        stranger.store()["k"] = 1
    for call in stranger.stats, stranger.weights("w").subscribe().latest, stranger.queue("q", capacity=1).pop:
        with pytest.raises(tb.Unauthorized):
            call()
    with pytest.raises(tb.Unauthorized):
        stranger.replay("t", capacity=1).insert(numbered(0, 1))
    assert "k" not in client.store()


def test_a_client_with_a_key_does_not_trust_a_broker_without(connect, key):
    with pytest.raises(tb.Unauthorized, match="without keys"):
        connect(key=key).stats()


def test_the_key_comes_from_the_environment_unless_one_is_passed(connect, locked, key, unlisted, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_KEY", str(key))
    assert not is_refused(connect(locked.address))
    assert is_refused(connect(locked.address, key=unlisted))


def test_commands_take_a_key(locked, key):
    refused, served = (
        CliRunner().invoke(main, ["stats", "--json", "--connect", locked.address, *flags])
        for flags in ([], ["--key", str(key)])
    )
    assert (refused.exit_code, "needs a key" in refused.output) == (1, True)
    assert json.loads(served.output)["broker"]["pid"] == locked.pid


def add_one(pickled):
    return pickle.loads(pickled).add("k", 1)


@posix_only
def test_a_pickled_handle_connects_without_the_keys_file(connect, locked, downstream):
    store = connect(locked.address, key=downstream).store()
    downstream.unlink()
    assert in_child(add_one, pickle.dumps(store)) == store["k"] == 1


def test_weights_are_pushed_under_keys(connect, locked, key, client):
    weights, subscriber = client.weights("w"), connect(locked.address, key=key, shm=False).weights("w")
    weights.publish(np.zeros(3))
    subscription = subscriber.subscribe(push=True)

    def arrives_without_a_fetch():
        fetches = stats_of(weights)["fetches"]
        version = weights.publish(np.ones(3))
        assert subscription.latest(min_version=version).data.tolist() == [1, 1, 1]
        return stats_of(weights)["fetches"] == fetches

    until(arrives_without_a_fetch)


@pytest.mark.parametrize("wrong", [None, "unlisted", "foreign"])
def test_pub_tells_a_stranger_nothing(request, connect, locked, client, key, listen, wrong):
    pushed = connect(locked.address, key=key, shm=False).weights("w").subscribe(push=True)  # or PUB carries no data
    (stranger, monitor), (member, _) = listen(wrong and request.getfixturevalue(wrong)), listen(key)
    recv_monitor_message(monitor)
    client.weights("w").publish(0)
    pushed.latest()
    publish_until_heard(client.weights("w"), member, "a trade secret")
    assert heard(stranger) == b""


def test_a_revoked_client_is_dropped_and_its_lease_goes_to_another(connect, locked, keyring, client, downstream):
    mine, theirs = client.queue("q", capacity=1), (leaver := connect(locked.address, key=downstream)).queue("q")
    mine.put("item")
    with contextlib.suppress(tb.Unauthorized), theirs.get():
        waiting = in_thread(theirs.pop)
        until_waiting(mine)
        keyring.revoke(downstream.stem)
        assert isinstance(waiting.exception(PATIENCE), tb.Unauthorized)
        assert mine.pop(timeout=PATIENCE) == "item"
    assert is_refused(leaver)
    assert is_refused(connect(locked.address, key=downstream))


def test_a_revoked_peer_that_keeps_its_connection_cannot_say_hello_again(locked, keyring, namespace, downstream):
    with Peer(locked.address, namespace, **ClientKey.read(downstream).socket_options()) as peer:
        assert peer.greet()["op"] == "welcome"
        keyring.revoke(downstream.stem)
        assert peer.receive()["error"] == "Unauthorized"
        assert peer.greet(client="someone else")["error"] == "Unauthorized"
        assert peer.ask("broker.stats")["error"] == "Unauthorized"


def test_a_revoked_subscriber_hears_no_more_and_the_others_go_on(
    connect, locked, keyring, client, key, downstream, listen
):
    (leaver, monitor), (member, _), weights = listen(downstream), listen(key), client.weights("w")
    subscription = connect(locked.address, key=key, shm=False).weights("w").subscribe(push=True)
    publish_until_heard(weights, leaver, "before")
    assert subscription.latest().data == "before"
    keyring.revoke(downstream.stem)
    until(lambda: recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH)
    publish_until_heard(weights, member, "afterwards")
    assert b"afterwards" not in heard(leaver)
    until(lambda: subscription.latest().data == "afterwards")


def test_a_refused_client_gets_in_once_its_key_is_allowed(connect, locked, keyring, unlisted):
    client = connect(locked.address, key=unlisted)
    assert is_refused(client)
    keys.write(keyring.path / "allowed" / f"{next(_names)}.pub", "", public=ClientKey.read(unlisted).pair.public)
    until(lambda: not is_refused(client))


@pytest.mark.parametrize("damage", ["no folder", "garbled"])
def test_an_allow_list_that_cannot_be_read_allows_nobody(foreign, damage):
    keyring = Keyring(foreign.parent)
    assert keyring.allowed()
    if damage == "garbled":
        (keyring.path / "allowed/client.pub").write_bytes(b"\xff")
    else:
        shutil.rmtree(keyring.path / "allowed")
    assert not keyring.allowed()


def test_a_restart_is_not_mistaken_for_a_refusal(connect, keyring, key, vacant_address):
    client = connect(vacant_address, key=key)
    waiting = in_thread(client.store().wait, "k")
    with tb.serve(bind=vacant_address, keys=keyring.path):
        until_waiting(client.store())
    with tb.serve(bind=vacant_address, keys=keyring.path):
        client.store()["k"] = 1
        assert waiting.result(PATIENCE) == 1


def test_a_handshake_that_is_cut_short_is_not_mistaken_for_a_refusal(connect, locked, key):
    with Proxy(locked.address) as proxy:
        for allowance in 5, 100, 240:  # in the greeting, the welcome and the ready
            proxy.cut_after(allowance, REPLIES)
            with tb.connect(proxy.address, key=key) as client:
                assert not is_refused(client)
        assert proxy.connections >= 6


def test_a_folder_without_keys_stops_the_start(tmp_path):
    with pytest.raises(tb.Invalid, match="tensorbroker keygen"):
        tb.serve(keys=tmp_path)


def test_keys_allow_other_hosts_on_every_socket_but_http():
    assert configure(bind="192.0.2.1:7", pub="192.0.2.1:8", keys="k").keys == Path("k").absolute()
    with pytest.raises(tb.Invalid, match="stays on loopback"):
        configure(http="192.0.2.1:7", keys="k")
    with pytest.raises(tb.Invalid, match="exclude"):
        configure(keys="k", insecure=True)


def test_http_needs_no_key_and_shows_neither_keys_nor_values(locked, keyring, key, client):
    client.store("named")["k"] = "a trade secret"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{locked.http}/stats") as response:
        page = response.read().decode()
    assert "named" in page
    assert not [word for word in ("a trade secret", *keyring.broker(), *ClientKey.read(key).pair) if word in page]


@posix_only
def test_segments_and_data_files_are_private_to_the_user(client, peer, data_dir):
    client.store()["k"] = np.zeros(1 << 20, np.uint8)
    for folder in map(Path, filter(None, [data_dir, peer.welcome["shm"]])):
        paths = [folder, *folder.rglob("*")]
        assert len(paths) > 2
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


@posix_only
def test_a_client_cannot_make_the_broker_open_a_path(peer, client, tmp_path):
    if (folder := peer.welcome["shm"]) is None:
        pytest.skip("needs shared memory")
    (decoy := tmp_path / "decoy").write_bytes(bytes(16))
    peer.send({"op": "prove", "nonce": Path(folder, "nonce").read_bytes()})
    assert peer.ask("broker.lease", size=1 << 20)["segment"]
    for name in str(decoy), os.path.relpath(decoy, folder), "nonce":
        reply = peer.ask("weights.publish", name="w", values=[[layout("|u1", 16), 16, name], NONE], retire=[name])
        assert "holds no segment" in reply["message"]
    client.store(str(tmp_path / "made"))["k"] = 1
    assert list(tmp_path.iterdir()) == [decoy]
    assert Path(folder, "nonce").exists()
