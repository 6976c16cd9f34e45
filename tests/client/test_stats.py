"""The figures of `client.stats()` and `GET /stats`."""

import json
import os
import urllib.error
import urllib.request

import numpy as np
import pytest

from tests.helpers import numbered, stats_of, until


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        assert response.headers["Content-Type"] == "application/json"
        return json.load(response)


def test_a_table_shows_its_size_bytes_counts_and_rates(client, namespace):
    replay = client.replay("t", capacity=8)
    replay.insert(numbered(0, 10))
    replay.sample(5)
    figures = client.stats()["namespaces"][namespace]["replay"]["t"]
    expected = {"size": 8, "capacity": 8, "bytes": 160, "inserts": 10, "samples": 5, "evictions": 2, "waiting": 0}
    assert figures.items() >= expected.items()
    assert figures["fields"] == {"n": "int64 ()", "obs": "float32 (3,)"}

    def rates_are_up():
        replay.insert(numbered(0, 1))
        replay.sample(1)
        return stats_of(replay)["insert_rate"] > 0 and stats_of(replay)["sample_rate"] > 0

    until(rates_are_up)


def test_weights_show_the_bytes_of_the_newest_version_only(client):
    weights = client.weights("w")
    for size in 50_000, 20_000:
        weights.publish(np.zeros(size, np.uint8))
    figures = stats_of(weights)
    assert (figures["version"], figures["publishes"]) == (2, 2)
    assert 20_000 <= figures["bytes"] < 22_000


def test_a_client_is_listed_with_its_traffic_until_it_closes(connect, namespace):
    observer, actor = connect(), connect(name="actor-7", shm=False)
    actor.weights("w").publish(np.zeros(100_000, np.uint8))
    (listed,) = (peer for peer in observer.stats()["clients"] if peer["name"] == "actor-7")
    assert (listed["namespace"], listed["pid"], listed["transport"]) == (namespace, os.getpid(), "tcp")
    assert listed["bytes_out"] < 100_000 < listed["bytes_in"]
    actor.close()
    until(lambda: "actor-7" not in [peer["name"] for peer in observer.stats()["clients"]], timeout=20)


def test_http_gives_the_same_dict_as_the_client(client, shared_broker, namespace):
    client.replay("t", capacity=8).insert(numbered(0, 3))
    client.weights("w").publish(1)
    client.finish()

    def steady(stats):
        kinds = stats["namespaces"][namespace]
        figures = {**kinds["replay"]["t"], **kinds["weights"]["w"], "finished": kinds["finished"]}
        shape = [list(part) for part in (stats, stats["broker"], stats["clients"][0], figures)]
        return shape, {key: value for key, value in figures.items() if not key.endswith(("rate", "age", "blocked"))}

    assert steady(get(f"{shared_broker.http}/stats")) == steady(client.stats())


def test_an_unknown_route_is_not_found(shared_broker):
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(f"{shared_broker.http}/nothing-here")
