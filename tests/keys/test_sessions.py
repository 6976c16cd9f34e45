"""A session keeps to its key: across hellos, when the key's entry changes, and in the log."""

import os
import socket
from contextlib import suppress

import numpy as np
import pytest
import zmq

import tensorbroker as tb
from tensorbroker.protocol.topics import DATA, ECHO, Topic
from tests.helpers import PATIENCE, in_thread, until, until_waiting
from tests.keys.helpers import is_refused
from tests.peer import NONE, Peer

WRITE = {"name": "s", "keys": ["k"], "values": [NONE]}


@pytest.mark.parametrize("key", ["reader", "theirs"])
def test_a_lesser_key_cannot_take_over_a_session_by_its_id(entrance, namespace, key):
    with entrance.peer("ours", namespace) as victim:
        for where, error in (namespace, "Unauthorized"), ("theirs-1", "Invalid"):
            with entrance.peer(key, where, client=victim.hello["client"], attempt=9) as other:
                assert other.welcome["error"] == error
        assert victim.ask("store.set", **WRITE)["applied"]


@pytest.mark.parametrize(("first", "second"), [("reader", "reader"), ("theirs", "theirs"), ("full", "ours")])
def test_a_session_is_resumed_by_its_own_key_or_by_one_that_may_write(entrance, namespace, first, second):
    with (
        entrance.peer(first, namespace) as old,
        entrance.peer(second, namespace, client=old.hello["client"], attempt=2) as new,
    ):
        assert new.welcome["session"] == old.welcome["session"]


def test_a_key_that_resumes_a_session_gets_no_reply_that_it_could_not_have_asked_for(connect, direct, namespace):
    connect(direct, "theirs", namespace="theirs-peeked").store()["k"] = "a trade secret"
    peek = {"op": "broker.peek", "id": 1, "namespace": "theirs-peeked", "kind": "store", "resource": "default"}
    with direct.peer("full", namespace) as old:
        old.send(peek := peek | {"start": 0, "count": 1})
        assert old.receive()["count"] == 1
        with direct.peer("ours", namespace, client=old.hello["client"], attempt=2, open=[1]) as new:
            new.send(peek)
            assert new.receive()["error"] == "Unauthorized"


def test_a_second_hello_and_keys_that_it_makes_up_gain_nothing(entrance, namespace):
    with entrance.peer("reader", namespace) as peer:
        assert peer.greet(client=f"another of {namespace}", keys=[["full", ["*"], False]])["op"] == "welcome"
        assert peer.ask("store.set", **WRITE)["error"] == "Unauthorized"


@pytest.mark.parametrize(
    "keys", [1, [1], [["k", "*", False]], [["k", [], False]], [["k", [1], False]], [["k", ["*"], 1]], [[]] * 9], ids=str
)
def test_a_hello_with_malformed_keys_is_told_so(entrance, namespace, keys):
    with entrance.peer("full", namespace, keys=keys) as peer:
        assert peer.welcome["error"] == "Invalid"


def test_a_connection_that_takes_a_closed_ones_routing_id_does_not_get_its_rights(direct, namespace):
    options = {"routing_id": namespace.encode(), "rcvtimeo": 50}
    with Peer(direct.address, namespace, **direct.security("full"), routing_id=options["routing_id"]) as first:
        first.greet()

    def attempt():
        """ZeroMQ ignores a connection whose routing id is still taken."""
        with Peer(direct.address, namespace, **direct.security("reader"), **options) as second, suppress(zmq.Again):
            return second.ask("store.set", **WRITE)

    assert until(attempt)["op"] == "rejoin"


def test_a_key_that_becomes_read_only_stops_writing_and_gives_back_its_items(connect, entrance, owner):
    client = connect(entrance, key := entrance.add())
    (queue := owner.queue("q", capacity=2)).put("item")
    client.store()["k"] = 1
    with suppress(tb.Unauthorized), client.queue("q").get():
        waiting = in_thread(client.queue("q").pop)
        until_waiting(queue)
        entrance.rescope(key, read_only=True)
        assert isinstance(waiting.exception(PATIENCE), tb.Unauthorized)
        assert queue.pop(timeout=PATIENCE) == "item"
    assert (client.store()["k"], is_refused(client.store().add, "k")) == (1, True)


@pytest.mark.system
def test_a_key_that_loses_a_namespace_hears_no_more_of_it_until_it_is_given_back(connect, entrance, owner, namespace):
    client, bystander = connect(entrance, key := entrance.add(namespace)), connect(entrance, "ours")
    mine, theirs = (each.weights("w").subscribe(push=True) for each in (client, bystander))
    owner.weights("w").publish(np.full(1, 1))
    owner.store()["k"] = 1
    assert mine.latest().version == theirs.latest().version == client.store()["k"] == 1
    with entrance.peer(key, namespace) as peer:
        wanted = Topic(peer.welcome["epoch"], DATA, namespace, "w").encode()
    with entrance.subscriber(key, peer.welcome, wanted) as raw:
        until(lambda: owner.weights("w").publish("before") and raw.poll(50))
        entrance.rescope(key, namespaces=("elsewhere",))
        until(lambda: is_refused(client.store().get, "k"))
        raw.subscribe(echo := Topic(peer.welcome["epoch"], ECHO, "elsewhere", "w", "token").encode())
        while raw.recv_multipart()[0] != echo:
            pass
        version = owner.weights("w").publish("afterwards")
        assert theirs.latest(min_version=version).data == "afterwards"
        assert is_refused(mine.latest)
        raw.subscribe(echo := Topic(peer.welcome["epoch"], ECHO, "elsewhere", "w", "again").encode())
        while (message := raw.recv_multipart())[0] != echo:
            assert Topic.decode(message[0]).namespace == "elsewhere"
    entrance.rescope(key, namespaces=("*",))
    until(lambda: not is_refused(client.store().add, "k"))
    assert mine.latest().data == "afterwards"


def test_every_reset_delete_and_finish_is_logged_with_the_key_and_the_client(connect, entrance, namespace, log_file):
    client = connect(entrance, "ours", name="tidy\n")
    assert is_refused(connect(entrance, "reader").reset)
    client.queue("q", capacity=1).finish()
    for handle in client.replay("t"), client.queue("q"), client.store("s"), client.weights("w"):
        handle.delete()
    client.finish()
    client.reset()
    lines = [line for line in log_file.read_text().splitlines() if f"namespace '{namespace}'" in line]
    who = f"client 'tidy\\n' (pid {os.getpid()} on '{socket.gethostname()}') with key '{entrance.named('ours')}' "
    assert [line.partition(who)[2].removesuffix(f"namespace '{namespace}'") for line in lines] == [
        "finished queue 'q' of ",
        "deleted replay 't' of ",
        "deleted queue 'q' of ",
        "deleted store 's' of ",
        "deleted weights 'w' of ",
        "finished ",
        "reset ",
    ]


@pytest.mark.system
def test_the_log_names_an_entry_whose_scope_is_wrong(connect, direct, log_file):
    entry = direct.keyring.path / "allowed" / f"{(key := direct.add())}.pub"
    entry.write_text(entry.read_text() + "read_only = true\n")
    until(
        lambda: f"{entry} has a scope, and so needs the line `format = 2`; that key is refused" in log_file.read_text()
    )
    assert is_refused(connect(direct, key).stats)
