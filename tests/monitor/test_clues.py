"""A finding points at the slip behind a stall: a name, a key, a namespace, or a wait elsewhere."""

from unittest.mock import Mock

import pytest

from tensorbroker.monitor.diagnosis import names
from tensorbroker.protocol.rights import Key, Rights
from tests.monitor.run import LEASE, Run
from tests.peer import NONE


@pytest.fixture
def run():
    return Run()


def messages(run):
    return [finding["message"] for finding in run.stats()["diagnosis"]]


def set_key(run, session, key):
    run.ask(session, "store.set", "default", [NONE], keys=[key])


def await_key(run, session, key):
    run.ask(session, "store.get", "default", keys=[key], wait=True)


def test_a_misspelt_key_points_to_the_one_that_is_set(run):
    set_key(run, run.join(), "config")
    await_key(run, run.join(), "confg")
    list(run.seconds(LEASE // 3))
    run.wait(1)
    assert messages(run) == [
        "Clients have waited 11 s for key 'confg' of store 'default', which nobody has set in namespace 'n'. "
        "Did you mean 'config'?"
    ]


@pytest.mark.parametrize(("present", "awaited"), [("config", "done"), ("ready/1", "ready/2"), ("node-a", "node-b")])
def test_a_key_that_has_only_siblings_may_be_awaited_for_long(run, present, awaited):
    set_key(run, run.join(), present)
    await_key(run, run.join(), awaited)
    list(run.seconds(3 * LEASE))


@pytest.mark.parametrize(
    ("namespace", "kind", "name", "clue"),
    [
        ("n", "replay", "experiance", "Replay 'experiance' has writers and nothing else: is one of the two names"),
        ("n", "queue", "experience", "A queue of that name has writers and nothing else"),
        ("other", "replay", "experience", "The one in namespace 'other' has writers and nothing else"),
    ],
)
def test_a_slip_that_makes_two_resources_with_one_side_each(run, namespace, kind, name, clue):
    learner, actor = run.join(), run.join(namespace=namespace)
    run.create(learner, "replay", "experience", capacity=10)
    run.create(actor, kind, name, capacity=10)
    run.sample(learner, name="experience")
    (run.insert if kind == "replay" else run.put)(actor, name=name)
    run.wait(LEASE + 1)
    (message,) = messages(run)
    assert clue in message


def test_actors_that_fill_a_queue_learn_where_their_learner_waits(run):
    learner, actor = run.join(namespace="other"), run.join()
    run.create(learner, "queue", capacity=1), run.create(actor, "queue", capacity=1)
    run.ask(learner, "queue.get", count=1), run.put(actor), run.put(actor)
    run.wait(LEASE + 1)
    starved, full = messages(run)
    assert "namespace 'n' has writers" in starved and "namespace 'other' has readers" in full


def test_another_experiment_with_both_its_sides_is_no_clue(run):
    learner, other = run.join(), run.join(namespace="other")
    run.create(learner, "replay", capacity=10), run.create(other, "replay", capacity=10)
    run.sample(learner), run.insert(other), run.sample(other)
    run.wait(LEASE + 1)
    (message,) = messages(run)
    assert message.endswith("Check that the actors are running and insert into this table.")


@pytest.mark.parametrize(
    ("namespace", "leases", "clue"),
    [
        ("cartpol", 1 / 3, "Namespace 'cartpole' has one"),
        ("default", 1, "a namespace that has one, such as 'cartpole'"),
    ],
)
def test_one_client_in_the_wrong_namespace_beside_a_healthy_run(run, namespace, leases, clue):
    others = run.join(namespace="cartpole")
    run.create(others, "replay", capacity=10)
    run.insert(others), run.sample(others)
    run.insert(run.join(namespace=namespace))
    run.wait(leases * LEASE + 1)
    (message,) = messages(run)
    assert clue in message


@pytest.mark.parametrize("awaited", ["key 'go'", "weights 'w'"])
def test_a_starved_learner_is_told_what_its_actors_wait_for(run, awaited):
    learner, actor = run.join(), run.join()
    run.create(learner, "queue", capacity=4)
    run.publish(learner), run.put(actor), run.ask(learner, "queue.get", count=2)
    if "key" in awaited:
        await_key(run, actor, "go")
    else:
        run.ask(actor, "weights.fetch", "w", min_version=2, wait=True)
    run.wait(LEASE + 1)
    (message,) = messages(run)
    assert awaited in message.partition("Meanwhile a client has waited 31 s because ")[2]


def beside_a_healthy_run(run, name="experience", namespace="cartpole"):
    learner, actor = run.join(namespace=namespace), run.join(namespace=namespace)
    run.create(actor, "replay", name, capacity=10)
    run.insert(actor, name=name), run.sample(learner, name=name)


@pytest.mark.parametrize(
    ("namespace", "kind", "name", "clue"),
    [
        ("cartpole", "replay", "experiance", "Did you mean 'experience'?"),
        ("cartpole", "replay", "Expereince", "Did you mean 'experience'?"),
        ("cartpole", "queue", "experience", "did you mean client.replay()?"),
        ("cartpol", "replay", "experience", "The one in namespace 'cartpole' is read"),
    ],
)
def test_one_of_two_actors_fills_a_resource_that_nobody_reads(run, namespace, kind, name, clue):
    beside_a_healthy_run(run)
    run.create(stray := run.join("stray", namespace), kind, name, capacity=100)
    for _ in run.seconds(LEASE // 3):
        (run.insert if kind == "replay" else run.put)(stray, name=name)
    run.wait(1)
    (finding,) = run.stats()["diagnosis"]
    assert (finding["code"], finding["namespace"], finding["name"]) == ("never_read", namespace, name)
    assert clue in finding["message"] and "'stray'" in finding["message"]
    run.sessions.dismiss(stray, run.now)
    assert run.codes() == []


def test_a_sweep_whose_later_learners_have_not_come_has_each_name_read_once(run, monkeypatch):
    for seed in range(20):
        beside_a_healthy_run(run, namespace=f"pong-seed{seed}")
        run.create(actor := run.join(namespace=f"pong-seed{20 + seed}"), "replay", "experience", capacity=10)
        run.insert(actor, name="experience")
    run.wait(LEASE)
    monkeypatch.setattr(names, "_family", family := Mock(wraps=names._family))
    assert run.codes() == []
    assert 40 <= family.call_count < 200


def test_two_near_names_before_any_learner_has_come(run):
    for name in "experience", "experiance":
        run.create(actor := run.join(), "replay", name, capacity=10)
        run.insert(actor, name=name), run.wait(1)
    run.wait(LEASE)
    (message,) = messages(run)
    assert message.startswith("Nobody reads replay 'experiance'") and message.endswith("Did you mean 'experience'?")


@pytest.mark.parametrize(
    ("read", "namespace", "name"),
    [
        ("experience", "seed-1", "experience_eval"),
        ("replay_train", "seed-1", "replay_valid"),
        ("task-1", "seed-1", "task-2"),
        ("experience", "seed-2", "experience"),
    ],
)
def test_data_that_is_collected_under_a_name_of_its_own(run, read, namespace, name):
    beside_a_healthy_run(run, read, "seed-1")
    run.create(collector := run.join(namespace=namespace), "replay", name, capacity=10)
    run.insert(collector, name=name), run.wait(2 * LEASE)
    assert run.codes() == []


@pytest.mark.parametrize(
    ("published", "leases", "clue"),
    [("policy", 1 / 3, "Did you mean 'policy'?"), ("net", 1, "It has weights 'net'."), (None, 1, "publish them.")],
)
def test_a_queue_whose_weights_name_nothing(run, published, leases, clue):
    run.create(actor := run.join(), "queue", capacity=4, weights="polcy", max_lag=1)
    if published:
        run.publish(actor, published)
    list(run.seconds(2 * LEASE))
    run.put(actor)
    list(run.seconds(round(leases * LEASE)))
    run.wait(1)
    (message,) = messages(run)
    assert message.startswith("Queue 't' has weights='polcy', which nobody has published") and message.endswith(clue)
    run.publish(actor, "polcy")
    assert run.codes() == []


def test_a_query_for_one_namespace_tells_of_the_others(run):
    for seed in range(300):
        run.engine.namespace(f"pong-seed{seed}").finished = True
    run.sample(run.join(namespace="stalled")), run.join(namespace="starting")
    run.wait(LEASE + 1)
    for namespace, codes, elsewhere in (None, 1, 0), ("stalled", 1, 0), ("pong-seed1", 0, 1), ("starting", 0, 1):
        stats = run.stats(namespace=namespace)
        assert (len(stats["diagnosis"]), stats["elsewhere"]) == (codes, elsewhere)
    (finding,) = run.stats(namespace="pong-sed299")["diagnosis"][:1]
    assert (finding["code"], finding["namespace"]) == ("unknown_namespace", "pong-sed299")
    assert "Did you mean 'pong-seed" in finding["message"]
    assert run.stats(namespace="staled")["diagnosis"][0]["message"].endswith("Did you mean 'stalled'?")


def test_a_scoped_key_is_told_of_no_other_namespace_and_not_that_it_is_empty(run):
    beside_a_healthy_run(run, namespace="bob")
    run.sample(run.join(namespace="bob"), name="nothing")
    alice = run.join(namespace="bobs")
    alice.rights = Rights((Key("alice", ("bobs",)),))
    run.sample(alice, name="experience"), run.wait(LEASE + 1)
    assert "'bob'" in run.stats(namespace="bobs")["diagnosis"][0]["message"]
    assert "'bob'" not in str(run.stats(alice))
    assert run.stats(alice, namespace="bobs")["elsewhere"] == 0
    there, absent = (run.stats(alice, namespace=name)["diagnosis"][0]["message"] for name in ("bob", "bos"))
    assert there == absent.replace("'bos'", "'bob'") and "key is not for namespace 'bob'" in there


def test_a_full_queue_names_the_quota_that_holds_it():
    run = Run(quotas={"n": 20_000})
    run.create(actor := run.join(), "queue", capacity=99)
    while not actor.open:
        run.put(actor)
    run.wait(LEASE)
    quota, full = messages(run)
    assert "of its quota of 20.0 kB" in quota and "of its quota of 20.0 kB" in full and "raise --quota" in full


def test_a_client_of_an_earlier_run_shows_that_the_data_is_lost(run):
    new, back = run.join(), run.join("survivor")
    new.since = run.engine.context.new_origin(run.now + 1)
    assert run.codes() == []
    back.since = run.engine.context.tick_at(run.now - 5)
    assert [(found["code"], found["namespace"]) for found in run.stats()["diagnosis"]] == [("data_lost", None)]
    run.create(back, "replay", capacity=1)
    run.wait(9 * LEASE)
    (message,) = messages(run)
    assert "lost whatever namespace 'n' held. It has 1 client from before: 'survivor'" in message
    run.wait(LEASE + 1)
    assert run.codes() == []
