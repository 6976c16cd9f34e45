"""The arithmetic of the stats, their pages and their slices."""

import logging
import random

import pytest

import tensorbroker as tb
from tensorbroker.core.weights import PublishTimes
from tensorbroker.monitor.query import Query
from tests.monitor.helpers import HOSTILE
from tests.monitor.run import Run


def test_time_blocked_counts_overlapping_waits_once():
    run = Run()
    first, second = run.join(), run.join()
    run.create(first, "queue", capacity=1)
    run.ask(first, "queue.get", count=1, timeout=4)
    run.wait(2)
    run.ask(second, "queue.get", count=1)
    run.wait(2), run.wait(3)
    blocked = run.stats()["namespaces"]["n"]["queue"]["t"]["blocked"]
    assert blocked["read"] == {
        "waiting": 1,
        "seconds": 7,
        "share": pytest.approx(0.75, 0.01),
        "stalled": 7,
        "idle": None,
    }
    run.put(first)
    run.wait(60)
    blocked = run.stats()["namespaces"]["n"]["queue"]["t"]["blocked"]
    assert blocked["read"] == {
        "waiting": 0,
        "seconds": 7,
        "share": pytest.approx(0, abs=1e-4),
        "stalled": 0,
        "idle": 60,
    }
    assert blocked["write"]["seconds"] == 0


def test_a_namespace_has_its_total_and_the_time_since_it_was_used():
    run = Run()
    run.engine.namespace("declared").finished = True
    client = run.join()
    run.create(client, "replay", capacity=100), run.create(client, "queue", capacity=1)
    run.insert(client), run.put(client)
    run.wait(7)
    namespaces = run.stats()["namespaces"]
    held = namespaces["n"]
    assert held["bytes"] == held["replay"]["t"]["bytes"] + held["queue"]["t"]["bytes"] > 800
    assert (held["quota"], held["idle"], namespaces["declared"]["idle"]) == (None, 7, None)


def test_a_table_below_min_size_estimates_when_it_will_be_ready():
    def ready_in():
        return run.stats()["namespaces"]["n"]["replay"]["t"]["ready_in"]

    run = Run()
    run.create(actor := run.join(), "replay", capacity=1000, min_size=1000)
    run.wait(4)
    assert ready_in() is None
    for second in range(1, 31):
        run.insert(actor, 10)
        run.wait(1)
        assert ready_in() == (None if second == 1 else pytest.approx(100 - second, rel=0.2))
    run.wait(20)
    assert ready_in() is None
    run.insert(actor, 700)
    assert ready_in() is None


def test_a_burst_at_the_start_says_nothing_of_when_a_table_will_be_ready():
    def ready_in():
        return run.stats()["namespaces"]["n"]["replay"]["t"]["ready_in"]

    run = Run()
    run.create(actor := run.join(), "replay", capacity=5000, min_size=5000)
    for _ in range(4):
        run.insert(actor, 300), run.wait(0.001)
    run.wait(1)
    assert ready_in() is None
    for second in range(1, 21):
        run.insert(actor, 10), run.wait(1)
        assert ready_in() == pytest.approx(380 - second, rel=0.3)


def test_a_lag_in_seconds_is_within_a_fifth_and_the_history_stays_small():
    versions, times, chance = PublishTimes(), [0.0], random.Random(0)
    for version in range(1, 20_001):
        times.append(times[-1] + chance.expovariate(10))
        versions.add(version, times[-1])
    for held in range(0, 20_000, 7):
        true, told = times[-1] - times[held + 1], times[-1] - versions.superseded(held)
        assert 0.8 * true <= told <= true
    assert len(versions._marks) <= 256 and versions.superseded(20_000) is None


def test_pages_cover_every_client_once_whoever_spoke_last():
    run = Run()
    sessions = [run.join(f"c{n}", "odd" if n % 2 else "even") for n in range(250)]
    names = []
    for offset in 0, 100, 200:
        run.sessions.heard_from(sessions[offset].route, run.now)
        page = run.stats(offset=offset)
        names += [client["name"] for client in page["clients"]]
    assert names == [session.name for session in sessions]
    assert page["paging"] == {"offset": 200, "limit": 100, "clients": 250, "departed": 0}
    odd = run.stats(namespace="odd", limit=2)
    assert [client["name"] for client in odd["clients"]] == ["c1", "c3"]
    assert (odd["paging"]["clients"], odd["broker"]["clients"]) == (125, 250)


def test_a_large_broker_is_counted_over_many_turns_while_it_changes():
    run, answers = Run(), []
    client = run.join()
    for n in range(1000):
        run.create(client, "queue", str(n), capacity=1)
    for _ in range(3):
        run.reporter.ask(Query(), lambda stats, now: answers.append(stats), run.now)
    turns = 0
    while run.reporter.busy:
        run.ask(client, "queue.delete", str(turns))
        run.reporter.advance(run.now)
        turns += 1
    first, second, third = (stats["namespaces"]["n"]["queue"] for stats in answers)
    assert turns > 20 and len(first) == 1000 > len(second) and second is third


def test_one_client_cannot_pile_up_requests_for_stats():
    run = Run()
    client = run.join()
    for n in range(100):
        run.create(client, "queue", str(n), capacity=1)
    with pytest.raises(tb.LimitExceeded, match="parked_requests"):
        for _ in range(2000):
            run.reporter.ask(Query(), lambda stats, now: None, run.now, client)


def test_departures_are_bounded_in_the_stats_and_in_the_log(caplog):
    run = Run()
    run.sessions.dismiss(run.join("a script that polls"), run.now)
    assert run.stats()["departed"] == []
    for n in range(1200):
        run.create(session := run.join(HOSTILE[n % len(HOSTILE)]), "store")
        run.sessions.detach(session, run.now)
    run.sessions.expire(run.now + 60)
    stats = run.stats()
    assert (stats["paging"]["departed"], stats["broker"]["departures"]["disconnected"]) == (1000, 1200)
    lines = [record.getMessage() for record in caplog.records if record.levelno >= logging.INFO]
    assert len(lines) == 11 and lines[-1].startswith("1,190 more clients")
    assert all(line.isprintable() for line in lines)
    assert all(repr(name) in line for name, line in zip(HOSTILE, lines, strict=False))
