"""Each finding, provoked in a real broker."""

import contextlib
import errno
import functools
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tests.helpers import in_thread, numbered, posix_only, start_script, until
from tests.monitor.helpers import codes, diagnosed, fetch, scrape, value_of
from tests.peer import Peer


@pytest.fixture
def join(connect, brisk_broker):
    yield functools.partial(connect, brisk_broker.address)
    connect(brisk_broker.address).reset()


@pytest.fixture
def found(join, namespace):
    return functools.partial(diagnosed, join(), namespace)


def test_a_table_never_reaches_min_size(join, found, namespace, brisk_broker):
    replay = join().replay("t", capacity=100, min_size=50)
    replay.insert(numbered(0, 12))
    sample = in_thread(replay.sample, 1)
    finding = found("below_min_size", "holds 12 of min_size 50")
    assert (finding["namespace"], finding["kind"], finding["name"]) == (namespace, "replay", "t")
    until(lambda: value_of(scrape(brisk_broker.http), "diagnosis", code="below_min_size") == 1)
    replay.insert(numbered(12, 50))
    sample.result()
    assert "below_min_size" not in codes(join(), namespace)


def test_all_episodes_are_shorter_than_a_window(join, found, namespace, brisk_broker):
    replay = join().replay("t", capacity=100, length=8)
    (stream := replay.stream()).extend(np.zeros(3), last=True)
    assert (len(replay), codes(join(), namespace)) == (3, [])
    stream.extend(np.zeros(5), last=True)
    assert "pad=True" in found("no_windows", "all 2 of its episodes are shorter than length 8")["message"]
    stream.extend(np.zeros(9))
    assert (len(replay), codes(join(), namespace)) == (17, [])
    until(lambda: value_of(scrape(brisk_broker.http), "replay_windows", namespace=namespace) == 2)


def test_too_many_environments_share_a_table_for_any_window_to_be_whole(join, found):
    replay = join().replay("t", capacity=20, length=8)
    replay.stream(10).extend(np.zeros((30, 10)))
    in_thread(replay.sample, 1)
    assert "raise its capacity" in found("no_windows", "open episodes: 10")["message"]


def test_the_limiter_starves_a_learner(join, found):
    replay = join().replay("t", capacity=100, samples_per_insert=2, slack=4)
    replay.insert(numbered(0, 3))
    in_thread(list, replay.batches(10))
    assert "raise samples_per_insert" in found("learner_starved", "6 samples ahead of samples_per_insert 2")["message"]


def test_the_limiter_holds_the_actors(join, found):
    replay = join().replay("t", capacity=100, samples_per_insert=2, slack=4)
    replay.insert(numbered(0, 11))
    replay.flush()
    replay.insert(numbered(11, 12))
    assert "no sample yet" in found("limiter_holds_actors", "20 samples behind samples_per_insert 2")["message"]


def test_a_queue_starves_a_learner(join, found):
    queue = join().queue("q", capacity=8)
    queue.put(1)
    in_thread(list, queue.batches(4))
    found("learner_starved", "It has 1 item ready and 0 leased")


def test_a_learner_starves_because_all_that_is_put_is_stale(join, found):
    client = join()
    queue = client.queue("q", capacity=8, weights="w", max_lag=1)
    client.weights("w").publish(0, version=9)
    in_thread(join().queue("q").pop)
    found("learner_starved", "raise max_lag", meanwhile=lambda: queue.put(0, version=1))


def test_a_full_queue_holds_the_actors(join, found):
    queue = join().queue("q", capacity=2)
    in_thread(lambda: [queue.put(n) for n in range(3)])
    assert "raise capacity" in found("queue_full", "holds 2 of capacity 2")["message"]


def test_an_actor_does_not_load_new_weights(join, found, namespace):
    weights, actor = join().weights("w"), join(name="sleepy")
    weights.publish(np.zeros(1))
    subscriber, replay = actor.weights("w").subscribe(), actor.replay("t", capacity=8)
    subscriber.latest()

    def work():
        weights.publish(np.zeros(1))
        replay.insert(numbered(0, 1))

    found("weights_stale", "in 1 actor: 'sleepy'", work)

    def lag():
        (listed,) = (c for c in actor.stats(namespace=namespace)["clients"] if c["name"] == "sleepy")
        return listed["weights"]["w"]

    newest = weights.publish(np.zeros(1))
    assert (lag()["version"], lag()["lag"]) == (1, newest - 1)
    subscriber.latest(min_version=newest)
    until(lambda: lag() == {"version": newest, "lag": 0, "lag_seconds": 0})


def test_a_learner_stops_publishing(join, found):
    weights, actor = join().weights("w"), join()
    for _ in range(4):
        weights.publish(np.zeros(1))
    subscriber, replay = actor.weights("w").subscribe(), actor.replay("t", capacity=8)
    subscriber.latest(min_version=4)
    found("weights_stale", "with 1 actor still at work", lambda: replay.insert(numbered(0, 1)))


def test_an_actor_hangs_while_the_learner_goes_on(join, found):
    queue, table = join(name="hung").queue("q", capacity=1, on_full="drop_oldest"), join().replay("t", capacity=1)
    table.insert(numbered(0, 1))
    queue.put(0)
    end = time.monotonic() + 0.3
    until(lambda: (late := time.monotonic() > end, queue.put(0)) and late)
    found("actor_silent", "'hung'", lambda: table.sample(1))


@pytest.mark.parametrize("kind", ["replay", "queue"])
def test_a_learner_sleeps_in_its_loop_while_nothing_holds_the_actors(join, found, kind):
    settings = {"on_full": "drop_oldest"} if kind == "queue" else {}
    written, read = (getattr(join(name=name), kind)("t", capacity=50, **settings) for name in ("actor", "sleeper"))

    def act():
        written.put(0) if kind == "queue" else written.insert(numbered(0, 1))

    for _ in range(10):
        act()
    with read.batches(2) as batches:
        next(batches), next(batches)
        assert " ago" in found("consumer_stuck" if kind == "queue" else "learner_silent", "'sleeper'", act)["message"]


def test_a_learner_updates_with_the_ids_of_another_table(join, found):
    replay, other = (join().replay(name, capacity=8, alpha=0.5) for name in ("t", "other"))
    replay.insert(numbered(0, 8)), other.insert(numbered(0, 8))
    ids = other.sample(4).ids
    found("updates_skipped", "not this table's", lambda: replay.update_priorities(ids, np.ones(4)))


@pytest.mark.system
@pytest.mark.parametrize(("before", "after", "lost"), [(None, None, True), ("a", "b", True), ("a", "a", False)])
def test_a_broker_restarts_under_its_clients(connect, namespace, vacant_address, tmp_path, before, after, lost):
    client = connect(vacant_address)
    replay = client.replay("t", capacity=8)
    with tb.serve(bind=vacant_address, data_dir=before and tmp_path / before):
        replay.insert(numbered(0, 3))
        assert (len(replay), client.stats()["diagnosis"]) == (3, [])
    with tb.serve(bind=vacant_address, data_dir=after and tmp_path / after):
        assert (len(replay), codes(client, namespace)) == ((0, ["data_lost"]) if lost else (3, []))
        client.reset()
        assert client.stats()["diagnosis"] == []


@pytest.mark.system
@pytest.mark.parametrize("setup", ["limiter", "no limiter", "block", "drop_oldest"])
def test_a_learner_that_prefetches_and_evaluates_raises_one_alarm(setup):
    """Each pause is a lease, and the last is a hang."""
    lease, stop = 1.5, threading.Event()

    def handle(client):
        if "limiter" in setup:
            return client.replay("t", capacity=100, **({"samples_per_insert": 1} if setup == "limiter" else {}))
        return client.queue("t", capacity=16, on_full=setup)

    def act():
        with contextlib.suppress(tb.Finished), tb.connect(broker.address) as client:
            while not stop.wait(0.002):
                handle(client).insert(numbered(0, 20)) if "limiter" in setup else handle(client).put(0)

    def watch(seconds):
        end, seen = time.monotonic() + seconds, set()
        until(lambda: seen.update(codes(learner, "default")) or time.monotonic() > end)
        return seen

    with tb.serve(lease=lease) as broker, tb.connect(broker.address) as learner:
        actor, alarms = in_thread(act), []
        with handle(learner).batches(4) as batches:
            for pause in lease, lease, 2.6 * lease:
                for _ in range(40):
                    next(batches)
                alarms.append(bool(watch(pause)))
        stop.set(), learner.finish(), actor.result()
    assert alarms == [True, False, True]


def test_a_client_falls_silent(join, found, brisk_broker, namespace):
    join().store()["k"] = 1
    with Peer(brisk_broker.address, namespace) as frozen:
        frozen.greet(name="frozen")
        frozen.post("store.len", name="default")
        found("client_lost", "'frozen' (pid 1 on 'here'). It was not heard for a lease")
    assert {"name": "frozen", "reason": "silent"}.items() <= join().stats(namespace=namespace)["departed"][0].items()


@posix_only
def test_a_killed_actor_is_lost_and_one_that_exits_is_not(client, shared_broker, namespace):
    script = """
        import os, sys, tensorbroker as tb
        killed = os.fork() == 0
        client = tb.connect(sys.argv[1], namespace=sys.argv[2], name="killed" if killed else "done")
        client.queue("q", capacity=8).put(1)
        os.kill(os.getpid(), int(sys.argv[3])) if killed else os.wait()
    """
    with start_script(script, shared_broker.address, namespace, int(signal.SIGKILL)) as process:
        assert process.wait() == 0
    diagnosed(client, namespace, "client_lost", "lost 1 client: 'killed'")
    departed = until(lambda: (gone := client.stats(namespace=namespace)["departed"])[1:] and gone)
    assert {(c["name"], c["reason"], c["items_in"]) for c in departed} == {
        ("done", "closed", 1),
        ("killed", "disconnected", 1),
    }
    client.reset()
    client.store()["k"] = "a new run"
    assert codes(client, namespace) == []


def test_waits_on_names_that_nobody_created_point_to_the_near_ones(join, found, namespace):
    client, elsewhere = join(), join(namespace=f"{namespace}-other")
    len(client.replay("experience", capacity=8)), len(elsewhere.queue("rollouts", capacity=8))
    client.weights("policy").publish(0)
    client.store("config")["k"] = 1
    in_thread(client.replay("experiance").sample, 1)
    in_thread(client.queue("experience").pop)
    in_thread(client.queue("rollouts").pop)
    in_thread(client.queue("unheard of").pop)
    in_thread(client.weights("Policy").subscribe().latest)
    in_thread(client.store("confg").wait, "k")
    client.store()["start"] = True
    in_thread(client.store().wait, "Start")
    assert found("missing_name", "Did you mean 'experience'?")["name"] == "experiance"
    assert found("missing_name", "client.replay()")["name"] == "experience"
    assert found("missing_name", f"Namespace '{namespace}-other' has one")["name"] == "rollouts"
    assert found("missing_name", "capacity= or max_bytes=")["name"] == "unheard of"
    assert found("missing_name", "Did you mean 'policy'?")["name"] == "Policy"
    assert found("missing_name", "Did you mean 'config'?")["name"] == "confg"
    assert found("missing_name", "Did you mean 'start'?")["name"] == "default"
    elsewhere.reset()


def test_memory_and_a_limit_are_nearly_reached(connect, namespace):
    with tb.serve(max_memory="1MB", limits={"resources": 2}) as broker:
        client = connect(broker.address)
        client.store("big")["k"] = np.zeros(800_000, np.uint8)
        assert client.stats()["diagnosis"] == []
        client.store("more")["k"] = np.zeros(120_000, np.uint8)
        memory, limit = client.stats()["diagnosis"]
    assert memory["code"] == "memory_full" and "of max_memory 1.0 MB" in memory["message"]
    assert f"by store 'big' of namespace '{namespace}'" in memory["message"]
    assert limit["code"] == "limit_near" and "2 of the 2 resources" in limit["message"]


def test_the_brokers_core_is_saturated(join, found):
    replay, stop = join().replay("t", capacity=10_000, alpha=0.6), threading.Event()
    replay.insert(numbered(0, 10_000, width=1))

    def learn():
        with replay.batches(50_000, prefetch=8) as batches:
            next(batch for batch in batches if stop.is_set())

    learner = in_thread(learn)
    try:
        found("broker_saturated", "its loop is busy")
    finally:
        stop.set()
    learner.result()


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs prlimit")
def test_a_journal_that_cannot_write_fails_the_health_check(connect, namespace, tmp_path):
    with tb.serve(data_dir=tmp_path) as broker:
        client, process = connect(broker.address), psutil.Process(broker.pid)
        client.store()["k"] = 0
        assert fetch(broker.http, "/healthz").json == {"status": "ok"}
        _, hard = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (1, hard))
        with pytest.raises(tb.Unavailable):
            client.store()["k"] = 1
        diagnosed(client, namespace, "journal_failing", os.strerror(errno.EFBIG))
        health, samples = fetch(broker.http, "/healthz"), scrape(broker.http)
        assert health.status == 503 and "journal cannot write" in health.json["problems"][0]
        assert (value_of(samples, "healthy"), value_of(samples, "journal_failing")) == (0, 1)
        process.rlimit(psutil.RLIMIT_FSIZE, (hard, hard))
        until(lambda: fetch(broker.http, "/healthz").status == 200)


@pytest.mark.system
def test_a_healthy_run_says_that_nothing_is_wrong_from_start_to_finish():
    """Four leases of a warm-up, a limiter, a queue that is always full, prefetching, and an actor that leaves."""
    lease = 4

    def act(seconds):
        # Closing raises `Finished` too, if a last insert has come after the finish.
        with contextlib.suppress(tb.Finished), tb.connect(broker.address) as client:
            subscriber, model = client.weights("w").subscribe(), np.zeros(4)
            replay, queue, end = client.replay("t"), client.queue("q"), time.monotonic() + seconds
            subscriber.load_into(model, wait=True)
            while time.monotonic() < end:
                subscriber.load_into(model)
                replay.insert(numbered(0, 10))
                queue.put(0, version=subscriber.version)

    def consume():
        for _ in learner.queue("q", capacity=4).batches(2):
            time.sleep(0.02)

    def learn():
        learner.weights("w").publish(np.zeros(4))
        for _ in learner.replay("t", capacity=5000, min_size=3000, samples_per_insert=1, slack=100).batches(10):
            time.sleep(0.02)
            learner.weights("w").publish(np.zeros(4))

    with tb.serve(lease=lease) as broker, tb.connect(broker.address) as learner:
        work = [in_thread(act, 2 * lease), in_thread(act, 60), in_thread(consume), in_thread(learn)]
        while (stats := fetch(broker.http, "/stats").json)["broker"]["uptime"] < 4 * lease:
            assert stats["diagnosis"] == []
            time.sleep(0.05)
        held = stats["namespaces"]["default"]
        assert held["replay"]["t"]["blocked"]["write"]["seconds"] and held["queue"]["q"]["blocked"]["write"]["seconds"]
        assert [gone["reason"] for gone in stats["departed"]] == ["closed"]
        learner.finish()
        for future in work:
            future.result()
        assert learner.stats()["diagnosis"] == []
