"""The broker's history of figures and findings, on a clock that the test turns, and its route."""

import pickle

import pytest

from tensorbroker.monitor import history as history_module
from tensorbroker.monitor.history import History
from tests.helpers import until
from tests.monitor.helpers import fetch
from tests.monitor.run import Run


def watch(run, history, seconds, step=5):
    for _ in range(seconds // step):
        run.wait(step)
        history.record(run.stats(), run.now)


def column(history, run, name, namespace=None, since=0):
    read = history.read(namespace, since, run.now)
    return [row[read["columns"].index(name)] for row in read["moments"]]


def test_it_keeps_an_hour_at_one_moment_in_five_seconds_however_often_it_is_told():
    run = Run()
    history = History(run.now)
    watch(run, history, 14, step=1)
    assert column(history, run, "time") == [1004, 1009, 1014]
    assert column(history, run, "time", since=1009) == [1014]
    stats = run.stats()
    for _ in range(800):
        run.now += 5
        stats["broker"]["uptime"] += 5
        history.record(stats, run.now)
    times = column(history, run, "time")
    assert (len(times), times[0], times[-1]) == (720, run.now - 3595, run.now)


def test_a_clock_that_is_set_back_leaves_the_moments_in_order():
    run = Run()
    history = History(run.now)
    watch(run, history, 20)
    run.wait(1)
    history.record(run.stats(), 1012)
    assert column(history, run, "time") == [1005, 1012]


def test_namespaces_in_use_are_kept_first_and_all_count_in_the_whole(monkeypatch):
    monkeypatch.setattr(history_module, "_NAMESPACES", 2)
    run = Run()
    history = History(run.now)
    for name, count in ("left", 1), ("a", 20), ("b", 300):
        run.create(client := run.join(namespace=name), "replay", capacity=1000)
        run.insert(client, count)
        watch(run, history, 5)
        if name == "left":
            run.sessions.dismiss(client, run.now)
    held = {name: column(history, run, "in_tables", name) for name in (None, "left", "a", "b")}
    assert held == {None: [1, 21, 321], "left": [1, 1, None], "a": [None, 20, 20], "b": [None, None, 300]}


def test_a_finding_has_its_beginning_its_end_and_its_latest_message():
    run = Run()
    history, client = History(run.now), run.join()
    run.create(client, "queue", capacity=1)
    run.ask(client, "queue.get", count=1)
    watch(run, history, 50)
    (finding,) = history.read(None, run.now, run.now)["findings"]
    assert (finding["code"], finding["began"], finding["ended"]) == ("learner_starved", 1035, None)
    run.put(client)
    watch(run, history, 5)
    assert history.read("n", 0, run.now)["findings"] == [finding | {"ended": 1055}]
    assert "nothing for 50 s" in finding["message"]
    for namespace, since, now in ("other", 0, run.now), (None, 1055, run.now), (None, 0, run.now + 3600):
        assert history.read(namespace, since, now)["findings"] == []


def test_its_size_is_bounded_whatever_comes_and_goes(monkeypatch):
    monkeypatch.setattr(history_module, "_SPAN", 45)  # That makes ten moments, where an hour has 721.
    run = Run()
    run.create(run.join(), "queue", capacity=1)
    stats, history = run.stats(), History(0)
    empty = stats["namespaces"]["n"] | {"queue": {}}
    for step in range(30):
        stats["namespaces"] = {f"{step}-{n}".ljust(1024, "x"): empty for n in range(450)}
        stats["diagnosis"] = [
            {"code": "c", "message": name * 9, "namespace": name * 9, "kind": "queue", "name": name * 9}
            for name in list(stats["namespaces"])[:40]
        ]
        stats["broker"]["uptime"] = step
        history.record(stats, 5.0 * step)
    assert len(pickle.dumps(history._moments)) / 10 * 721 < 11e6
    assert len(pickle.dumps([history._open, history._ended])) < 2e6


def test_a_broker_keeps_it_unasked_and_a_look_at_the_stats_renews_it(shared_broker):
    last = until(lambda: fetch(shared_broker.http, "/history").json["moments"])[-1][0]
    fetch(shared_broker.http, "/stats?limit=0")
    assert fetch(shared_broker.http, f"/history?since={last}").json["moments"][-1][0] > last


@pytest.mark.parametrize("query", ["since=x", "since=nan", "limit=1"])
def test_a_bad_query_is_told_why(shared_broker, query):
    answer = fetch(shared_broker.http, f"/history?{query}")
    assert answer.status == 400 and query.partition("=")[0] in answer.json["error"]
