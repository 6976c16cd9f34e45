"""Healthy runs of many leases say that nothing is wrong. Most then go wrong, to show that the rule was watching."""

import pytest

from tensorbroker.wire import header
from tests.monitor.run import LEASE, Run


@pytest.fixture
def run():
    return Run()


def test_an_idle_broker(run):
    client = run.join()
    run.create(client, "replay", capacity=10, min_size=5)
    run.create(client, "queue", capacity=1)
    run.insert(client), run.put(client), run.publish(client), run.publish(client), run.publish(client)
    run.load(client)
    run.ask(client, "store.get", "default", keys=["done"], wait=True)
    run.wait(100 * LEASE)
    assert run.codes() == []


def test_processes_that_start_in_any_order_and_then_warm_up(run):
    learner, actor = run.join(), run.join()
    run.sample(learner)
    list(run.seconds(LEASE - 1))
    run.create(actor, "replay", capacity=1000, min_size=1000)
    list(run.seconds(LEASE - 1))
    for _ in run.seconds(5 * LEASE):
        run.insert(actor, 5)
    run.sessions.dismiss(actor, run.now)
    run.wait(LEASE + 1)
    assert run.codes() == ["below_min_size"]


def test_a_warm_up_that_would_take_days_is_reported(run):
    learner, actor = run.join(), run.join()
    run.create(actor, "replay", capacity=500_000, min_size=500_000)
    run.sample(learner)
    for _ in range(2 * LEASE):
        run.insert(actor)
        run.wait(1)
    (finding,) = run.stats()["diagnosis"]
    assert "holds 60 of min_size 500,000" in finding["message"] and "needs 139 h more" in finding["message"]


@pytest.mark.parametrize("held", ["write", "read"])
def test_a_limiter_that_always_holds_one_side(run, held):
    learner, actor = run.join(), run.join()
    run.create(actor, "replay", capacity=100, samples_per_insert=1, slack=2)
    insert, sample = lambda: run.insert(actor), lambda: run.sample(learner)
    fast, slow = (insert, sample) if held == "write" else (sample, insert)
    for _ in range(8):
        fast()
    for _ in run.seconds(3 * LEASE):
        slow(), fast()
    assert run.stats()["namespaces"]["n"]["replay"]["t"]["blocked"][held]["share"] > 0.99
    run.wait(LEASE / 3)
    assert run.codes() == ["limiter_holds_actors" if held == "write" else "learner_starved"]


def test_a_learner_that_still_has_prefetched_samples(run):
    learner = run.join()
    run.create(learner, "replay", capacity=100, samples_per_insert=1, slack=1)
    run.insert(learner)
    for _ in range(4):
        run.sample(learner, ahead=4)
    assert len(learner.open) == 2
    list(run.seconds(2 * LEASE))
    run.sample(learner, ahead=4), run.sample(learner, ahead=4)
    assert run.codes() == ["learner_starved"]


def test_a_learner_that_prefetches_from_an_empty_queue_while_it_trains(run):
    learner = run.join()
    run.create(learner, "queue", capacity=4)
    run.put(learner)
    first, _ = (run.ask(learner, "queue.get", count=1, consumer=1) for _ in range(2))
    list(run.seconds(2 * LEASE))
    run.ask(learner, "queue.settle", ack=learner.replies[first.id].result["items"], consumer=1)
    assert run.codes() == ["learner_starved"]


def test_polls_are_no_wait_but_timed_waits_add_up(run):
    learner = run.join()
    run.create(learner, "queue", capacity=4)
    for _ in run.seconds(2 * LEASE):
        run.ask(learner, "queue.get", count=1, timeout=0)
    for _ in range(LEASE + 2):
        run.ask(learner, "queue.get", count=1, timeout=0.5)
        run.wait(0.5), run.wait(0.5)
    assert run.codes() == ["learner_starved"]
    run.wait(2)
    assert run.codes() == []


def test_a_shards_learner_waits_by_weighing(run):
    learner, actor = run.join(), run.join()
    run.create(actor, "replay", capacity=100, min_size=50, shard=[0, 2])
    settings = header.dumps({"shard": [0, 2]})
    for _ in range(2 * LEASE + 4):
        run.ask(learner, "replay.weigh", settings=settings)
        run.ask(learner, "replay.draw", settings=settings, count=0, charge=0)
        run.wait(0.5)
    assert run.codes() == ["below_min_size"]


def test_a_finished_run(run):
    learner, actor = run.join(), run.join()
    run.create(actor, "queue", capacity=1)
    run.put(actor), run.put(actor), run.sample(learner)
    run.wait(1)
    run.sessions.detach(run.put(run.join()).session, run.now)
    run.wait(2 * LEASE)
    assert run.codes() == ["missing_name", "client_lost", "queue_full"]
    run.ask(learner, "namespace.finish")
    assert run.codes() == []


def test_actors_that_leave_cleanly_or_pause_by_habit_and_a_loader_of_demonstrations(run):
    loader, leaver, episodic, steady, hanging = (run.join(name) for name in ("a", "b", "c", "d", "hanging"))
    run.create(loader, "replay", capacity=100)
    run.insert(loader), run.insert(loader)
    for second in run.seconds(7 * LEASE):
        run.insert(steady), run.insert(hanging)
        if second < LEASE:
            run.insert(leaver)
        elif second == LEASE:
            run.sessions.dismiss(leaver, run.now)
        if second % (2 * LEASE) == 0:
            run.insert(episodic)
    run.wait(LEASE)
    assert run.codes() == [], "nothing else moves either"
    run.insert(steady)
    (finding,) = run.stats()["diagnosis"]
    assert finding["message"].startswith("1 actor went silent: 'hanging' (pid 1 on 'here'), still connected")


def test_a_lost_client_that_is_replaced_or_long_gone(run):
    first, second, watcher = run.join("actor"), run.join("actor"), run.join("stats")
    run.create(first, "replay", capacity=100)
    run.insert(second)
    run.wait(5)
    run.sessions.detach(watcher, run.now)
    assert run.codes() == []
    run.sessions.detach(first, run.now), run.sessions.detach(second, run.now)
    run.wait(1)
    assert "lost 2 clients" in run.stats()["diagnosis"][0]["message"]
    run.join("actor-77", pid=77)
    assert "lost 1 client:" in run.stats()["diagnosis"][0]["message"]
    run.wait(10 * LEASE)
    assert run.codes() == []


def test_a_lost_script_that_is_run_again_to_its_end(run):
    def load(pid, leave):
        run.create(script := run.join(f"load.py-{pid}", pid=pid), "replay", capacity=100)
        run.wait(1), leave(script, run.now), run.wait(1)
        return run.codes()

    assert load(1, run.sessions.dismiss) == []
    assert load(2, run.sessions.detach) == ["client_lost"]
    assert load(3, run.sessions.dismiss) == []


def test_actors_that_skip_versions_and_an_evaluator_that_keeps_one(run):
    learner, actor, evaluator = run.join(), run.join(), run.join()
    run.create(actor, "replay", capacity=100)
    run.publish(learner), run.load(evaluator)
    for second in run.seconds(4 * LEASE):
        for _ in range(5):
            run.publish(learner)
        run.insert(actor)
        if second % LEASE == 0:
            run.load(actor)
    weights = run.stats()["namespaces"]["n"]["weights"]["w"]
    assert (weights["subscribers"], weights["lag"], weights["lag_seconds"]) == (2, 600, pytest.approx(4 * LEASE, 0.2))
    run.wait(2 * LEASE), run.publish(learner), run.insert(actor)
    assert run.codes() == ["weights_stale"]


@pytest.mark.parametrize("interval", [None, 5 * LEASE], ids=["frozen", "rare"])
def test_weights_that_are_meant_to_last(run, interval):
    learner, actor = run.join(), run.join()
    run.create(actor, "replay", capacity=100)
    for second in run.seconds(16 * LEASE):
        if second == 0 or (interval and second % interval == 0):
            run.publish(learner), run.load(actor)
        run.insert(actor)


def test_a_numbered_sibling_or_another_experiments_table_is_not_what_was_meant(run):
    client, other = run.join(), run.join(namespace="other")
    run.create(client, "replay", "shard-1", capacity=1)
    run.create(other, "replay", capacity=1)
    run.insert(other), run.sample(other)
    run.sample(client, name="shard-2"), run.sample(client)
    list(run.seconds(LEASE))
    run.wait(1)
    assert ["Start the process" in finding["message"] for finding in run.stats()["diagnosis"]] == [True, True]


def test_a_relay_that_watches_weights_is_not_waiting_for_them(run):
    run.ask(run.join("relay"), "weights.fetch", "w", min_version=1, wait=True, notice=True)
    list(run.seconds(2 * LEASE))
    run.ask(run.join(), "weights.fetch", "w", min_version=1, wait=True)
    run.wait(LEASE + 1)
    assert run.codes() == ["missing_name"]
