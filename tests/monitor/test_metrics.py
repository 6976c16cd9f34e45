"""The counters, in the stats and for Prometheus."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.monitor import metrics
from tensorbroker.monitor.diagnosis import CODES
from tests.helpers import in_thread, numbered, until
from tests.monitor.helpers import HOSTILE, fetch, scrape, value_of
from tests.monitor.run import LEASE, Run

DOCS = Path(__file__).parents[2] / "docs"


def test_counters_equal_what_the_clients_did_through_a_broken_link(connect, proxy, shared_broker, namespace):
    learner, actors = connect(name="learner"), [connect(proxy.address, name=f"actor-{n}", shm=n > 0) for n in range(3)]
    replay = learner.replay("t", capacity=200, alpha=0.6)
    queue = learner.queue("q", capacity=100, weights="w", max_lag=1, max_deliveries=2)
    replay.insert(numbered(0, 7))
    early = replay.sample(5)
    len(queue)

    def act(client):
        for step in range(20):
            client.replay("t").insert(numbered(0, step + 1))
            client.queue("q").put(step)
            client.store().add("steps", 1)
            if step == 10:
                proxy.cut()
        client.replay("t").flush()

    for future in [in_thread(act, client) for client in actors]:
        future.result()
    for _ in range(4):
        replay.update_priorities(replay.sample(16).ids, np.ones(16))
    replay.update_priorities(early.ids, np.ones(5))
    replay.flush()
    for version in range(3):
        learner.weights("w").publish(version)
    queue.put("stale", version=1)
    for _ in range(3):  # one item twice, which drops it, and the next once
        with contextlib.suppress(KeyError), queue.get():
            raise KeyError
    for _ in range(10):
        queue.pop()
    assert learner.store()["steps"] == 60
    until(lambda: len(queue) == 49)

    expected = {
        ("replay", "t"): {"inserts": 637, "samples": 69, "updates": 64, "skipped_updates": 5, "evictions": 437},
        ("queue", "q"): {"puts": 61, "acks": 10, "redeliveries": 2},
        ("store", "default"): {"writes": 60, "reads": 1},
        ("weights", "w"): {"publishes": 3, "pushes": 0, "fetches": 0},
    }
    stats, samples = learner.stats(namespace=namespace), scrape(shared_broker.http)
    held = stats["namespaces"][namespace]
    for (kind, name), counters in expected.items():
        assert {key: held[kind][name][key] for key in counters} == counters
        assert {key: value_of(samples, f"{kind}_{key}_total", namespace=namespace) for key in counters} == counters
    for reason, count in {"full": 0, "stale": 1, "max_deliveries": 1}.items():
        assert value_of(samples, "queue_dropped_total", namespace=namespace, reason=reason) == count
    items = {client["name"]: (client["items_in"], client["items_out"]) for client in stats["clients"]}
    assert items == {"learner": (8, 82), "actor-0": (230, 0), "actor-1": (230, 0), "actor-2": (230, 0)}
    assert (held["producers"], held["consumers"], held["queue"]["q"]["readers"]) == (4, 1, 1)


def test_the_brokers_traffic_includes_clients_that_have_left(connect):
    observer, actor = connect(), connect(shm=False)
    before = observer.stats()["broker"]
    actor.store()["k"] = np.zeros(1_000_000, np.uint8)
    actor.close()
    after = observer.stats()["broker"]
    assert 1_000_000 < after["bytes_in"] - before["bytes_in"] < 1_010_000


def test_hostile_names_stay_labels(connect, shared_broker):
    clients = [connect(namespace=name, name=f"client {name}") for name in HOSTILE]
    for count, (name, client) in enumerate(zip(HOSTILE, clients, strict=True), 1):
        client.store(name).set_many(dict.fromkeys(map(str, range(count)), 0))
    samples, text = scrape(shared_broker.http), fetch(shared_broker.http, "/metrics").body
    stats = fetch(shared_broker.http, "/stats").json
    for client in clients:
        client.reset()
    for count, name in enumerate(HOSTILE, 1):
        assert value_of(samples, "store_keys", namespace=name, name=name) == count
        assert stats["namespaces"][name]["store"][name]["size"] == count
    assert {sample.name for sample in samples} <= metrics.NAMES
    assert not any(value.startswith("client ") for sample in samples for value in sample.labels.values())
    if promtool := shutil.which("promtool"):
        checked = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True)
        assert checked.returncode == 0, checked.stderr


def test_hostile_names_are_quoted_in_findings():
    run = Run()
    for name in HOSTILE:
        client = run.join(name, namespace=name)
        run.create(client, "queue", f"{name}!", capacity=1)
        run.ask(client, "queue.get", name, count=1)
    run.wait(LEASE)
    findings = run.stats()["diagnosis"]
    assert [finding["name"] for finding in findings] == HOSTILE
    assert all(found["message"].isprintable() and repr(f"{found['name']}!") in found["message"] for found in findings)


@pytest.mark.system
def test_every_metric_has_a_sample_when_all_is_in_use(tmp_path):
    with tb.serve(data_dir=tmp_path, quotas={"*": "1GB"}) as broker, tb.connect(broker.address) as client:
        replay = client.replay("t", max_bytes=10_000, alpha=0.5, samples_per_insert=1)
        replay.insert(numbered(0, 2), [1, 2])
        replay.flush()
        len(client.replay("steps", capacity=8, length=2, like=0))
        client.queue("q", capacity=1, max_bytes=1000).put(0)
        client.store()["k"] = client.weights("w").publish(0)
        samples = scrape(broker.http)
    assert {sample.name for sample in samples} == metrics.NAMES
    assert value_of(samples, "replay_priority", stat="max") == pytest.approx(2)


def test_the_docs_name_every_metric_key_and_code(client, namespace):
    stats_page, diagnosis_page = ((DOCS / name).read_text("utf-8") for name in ("stats.md", "troubleshooting.md"))
    rows = re.findall(r"^\| (`.*?) \|", stats_page.partition("## Metrics")[2], re.MULTILINE)
    assert {f"tensorbroker_{name}" for row in rows for name in re.findall(r"`(\w+)`", row)} == metrics.NAMES
    assert tuple(re.findall(r"^\| `(\w+)` \|", diagnosis_page, re.MULTILINE)) == CODES
    len(client.replay("x", capacity=1)), len(client.queue("x", capacity=1)), client.store("x").add("k")
    client.weights("x").publish(0)
    stats = client.stats(namespace=namespace)
    held = stats["namespaces"][namespace]
    parts = [stats, stats["broker"], stats["broker"]["loop"], held, stats["clients"][0]]
    parts += [held[kind]["x"] for kind in ("replay", "queue", "store", "weights")]
    assert [key for part in parts for key in part if f"`{key.removesuffix('_rate')}" not in stats_page] == []


@pytest.mark.system
def test_a_relay_has_metrics_and_health_of_its_own_behind_its_token(vacant_address):
    with tb.serve(upstream=vacant_address, http_token="a-token-long-enough") as relay:
        assert [fetch(relay.http, path).status for path in ("/healthz", "/metrics")] == [200, 401]
        text = fetch(relay.http, "/metrics", Authorization="Bearer a-token-long-enough").body
    assert b'tensorbroker_diagnosis{code="upstream_unreachable"} 1.0' in text and b"loop_turns_total" in text
