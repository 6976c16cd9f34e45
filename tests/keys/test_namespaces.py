"""A key for some namespaces learns nothing of the others, by any path."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tensorbroker.client.weights import subscriber
from tensorbroker.monitor.query import Query
from tensorbroker.protocol.rights import Key, Rights
from tensorbroker.protocol.topics import DATA, ECHO, Topic
from tests.helpers import PATIENCE, in_thread, stats_of, until
from tests.monitor.run import LEASE, Run


def test_every_call_in_another_namespace_is_refused_with_the_keys_patterns(connect, entrance, owner, namespace):
    owner.weights("w").publish(0)
    outsider = connect(entrance, "theirs", timeout=None)
    calls = (
        outsider.weights("w").subscribe().latest,
        lambda: outsider.store().wait("k"),
        lambda: outsider.replay("t", capacity=1).insert(np.zeros(1)),
        lambda: outsider.stats(namespace=namespace),
        outsider.reset,
    )
    for call in calls:
        error = in_thread(call).exception(PATIENCE)
        assert isinstance(error, tb.Unauthorized)
        assert str(error) == (
            "key 'theirs' is only for the namespaces that match 'theirs-*' or 'OURS-*' or 'ours', "
            f"not for namespace '{namespace}'"
        )


@pytest.mark.parametrize("key", ["theirs", None], ids=["outside", "no key"])
def test_a_subscriber_that_will_be_refused_waits_for_no_pushes(connect, entrance, key, monkeypatch):
    monkeypatch.setattr(subscriber, "_ECHO_WAIT", 2 * PATIENCE)
    weights = connect(entrance, key).weights("w")
    assert isinstance(in_thread(lambda: weights.subscribe(push=True).latest()).exception(PATIENCE), tb.Unauthorized)


def test_the_stats_name_each_key_and_show_only_what_the_asker_may_see(connect, entrance, owner, namespace):
    for key, where in ("ours", namespace), ("theirs", "theirs-stats"):
        connect(entrance, key, namespace=where, name="stays").store()["k"] = 0
        with connect(entrance, key, namespace=where, name="leaves") as leaver:
            leaver.store()["k"] = 1
    seen = owner.stats(namespace=namespace)
    assert [(client["name"], client["key"]) for client in seen["clients"] + seen["departed"]] == [
        ("owner", "full"),
        ("stays", entrance.named("ours")),
        ("leaves", entrance.named("ours")),
    ]
    seen = connect(entrance, "theirs", namespace="default").stats(limit=1000)
    assert "ours-" not in json.dumps(seen) and "theirs-stats" in seen["namespaces"]
    assert [len(seen[part]) for part in ("clients", "departed")] == [seen["paging"][p] for p in ("clients", "departed")]
    assert seen["clients"] and seen["departed"]


def test_no_finding_names_a_hidden_namespace_even_if_its_owner_asks_at_the_same_time():
    run, key, answers = Run(), Key("k", ("mine",)), []
    mine, other = run.join(namespace="mine"), run.join(namespace="hidden")
    mine.authorize(key, Rights((key,)))
    for number in range(200):  # The collection takes several turns, so that askers overlap.
        run.create(other, "replay", f"t{number}", capacity=1)
    run.sample(mine, name="t0")
    run.wait(2 * LEASE)
    for session in other, other, mine, other:
        run.reporter.ask(Query(), lambda stats, _: answers.append(stats), run.now, session)
    while run.reporter.busy:
        run.reporter.advance(run.now)
    assert ["hidden" in json.dumps(stats["diagnosis"]) for stats in answers] == [True, True, False, True]
    assert [finding["code"] for finding in answers[2]["diagnosis"]] == ["missing_name"]


def test_inspect_exports_only_its_own_and_says_why_not_another(connect, direct, owner, namespace, tmp_path):
    owner.store()["k"] = connect(direct, "theirs", namespace="theirs-export").store()["k"] = 1
    command = ["inspect", "--connect", direct.address, "--key", str(direct.key("theirs"))]
    assert CliRunner().invoke(main, [*command, "--export", str(tmp_path / "all.npz")]).exit_code == 0
    with np.load(tmp_path / "all.npz") as exported:
        assert "theirs-export/store/default/k" in exported
        assert all(name.startswith("theirs-") for name in exported)
    refused = CliRunner().invoke(main, [*command, "--namespace", namespace])
    assert (refused.exit_code, "key 'theirs' is only for" in refused.output) == (1, True)


def test_an_outsider_hears_of_no_removal_and_counts_as_no_subscriber(entrance, owner, namespace):
    owner.store("secret").delete()
    owner.weights("w").publish(0)
    with entrance.peer("theirs", namespace, since=0) as peer:
        assert peer.welcome["missed"] == []
        owner.store("secret").delete()
        assert "why" in peer.ask("broker.explain", request=1, loaded={"w": [1, 1]})
        assert stats_of(owner.weights("w"))["subscribers"] == 0


def topic(welcome, namespace, channel=DATA, token=""):
    return Topic(welcome["epoch"], channel, namespace, "w", token).encode()


def namespaces_heard(socket, until_data):
    """Reads up to the push of these bytes."""
    heard = set()
    while True:
        first, *rest = socket.recv_multipart()
        heard.add(Topic.decode(first).namespace)
        if until_data in b"".join(rest):
            return heard


def await_echo(socket, welcome, namespace, token):
    """The echo says that the socket's earlier subscriptions have been judged."""
    socket.subscribe(echo := topic(welcome, namespace, ECHO, token))
    while socket.recv_multipart()[0] != echo:
        pass


def test_pub_gives_a_confined_key_only_whole_topics_of_its_own(connect, entrance, owner, namespace):
    home = f"theirs-{namespace}"
    own = connect(entrance, "theirs", namespace=home).weights("w")
    with entrance.peer("full", namespace) as peer:
        welcome = peer.welcome
    secret = topic(welcome, namespace)
    with (
        entrance.subscriber("ours", welcome, secret) as member,
        entrance.subscriber("theirs", welcome, b"", secret[:1], secret[:-1], secret, topic(welcome, home)) as outsider,
    ):
        await_echo(member, welcome, namespace, "member")
        await_echo(outsider, welcome, home, "outsider")
        owner.weights("w").publish("a trade secret")
        assert namespaces_heard(member, b"a trade secret") == {namespace}
        own.publish("their own")
        assert namespaces_heard(outsider, b"their own") == {home}


def test_pushes_go_on_until_the_last_subscriber_of_a_topic_has_left(direct, owner, namespace):
    weights = owner.weights("w")

    def is_pushed():
        pushes = stats_of(weights).get("pushes", 0)
        weights.publish(0)
        return stats_of(weights)["pushes"] > pushes

    with direct.peer("full", namespace) as peer:
        wanted = topic(welcome := peer.welcome, namespace)
    with direct.subscriber("reader", welcome, wanted) as last:
        await_echo(last, welcome, namespace, "last")
        for key, home in ("ours", namespace), ("theirs", "theirs-1"):
            with direct.subscriber(key, welcome, wanted) as passing:
                await_echo(passing, welcome, home, key)
        await_echo(last, welcome, namespace, "again")
        weights.publish("still wanted")
        assert namespaces_heard(last, b"still wanted") == {namespace}
    until(lambda: not is_pushed())
