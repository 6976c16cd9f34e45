"""Folders that earlier releases wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.journal.records import scan
from tests.helpers import stats_of

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


def rows(replay):
    """Every item, oldest first, and their chances."""
    while len(set((sample := replay.sample(200)).ids)) < len(replay):
        pass
    order = np.unique(sample.ids, return_index=True)[1]
    obs = sample.data.get("obs", sample.ids)
    return sample.data["n"][order], (obs["x"] if isinstance(obs, dict) else obs)[order], sample.probabilities[order]


def test_format_1_holds_every_kind_of_record():
    headers = [(file, record.header) for file in FORMAT_1.glob("*/*") for record in scan(file)]
    kinds = {"begin", "end", "stop", "retire", "change", "rows", "masses", "state"}
    assert {header["type"] for _, header in headers} == kinds
    assert {"start" in header for _, header in headers if header["type"] == "masses"} == {True, False}
    assert any(header.get("file", int(file.stem)) != int(file.stem) for file, header in headers)  # moved forward


def test_format_1_opens_with_all_its_values(site, connect, capfd):
    shutil.copytree(FORMAT_1, site.path)
    site.start()
    client = connect(site.address, namespace="run")
    held = client.stats()["namespaces"]["run"]
    assert (list(held["store"]), len(held["replay"]), held["finished"]) == (["../🙂"], 5, False)

    plain = client.replay("plain", capacity=20, min_size=5, samples_per_insert=2, slack=1000)
    assert (stats_of(plain)["inserts"], stats_of(plain)["samples"]) == (60, 7)
    n, obs, _ = rows(plain)
    np.testing.assert_equal((n, obs), (np.arange(40, 60), np.repeat(np.arange(40.0, 60)[:, None], 20, axis=1)))

    prioritized = client.replay("prioritized", capacity=4, alpha=1.0)
    assert rows(prioritized)[2] == pytest.approx(np.array([2, 4, 1, 8]) / 15)
    prioritized.insert({"n": np.array([4])})
    prioritized.flush()
    assert rows(prioritized)[2] == pytest.approx(np.array([4, 1, 8, 8]) / 21)

    for name, compress in ("frames", True), ("raw frames", False):
        n, obs, _ = rows(client.replay(name, max_bytes=100_000, frames={"obs": 2}, compress=compress))
        assert (n.tolist(), obs.shape) == (list(range(12)), (12, 4, 8, 8))
        assert (obs == (n[:, None] + np.arange(4))[..., None, None]).all()
    assert (len(client.replay("empty")), client.replay("empty").settings["capacity"]) == (0, 3)

    newest = client.weights("policy").subscribe().latest()
    np.testing.assert_equal((newest.version, newest.meta, newest.data), (5, {"loss": 0.5}, {"w": np.arange(3.0)}))

    queue = client.queue("rollouts", capacity=4, on_full="drop_oldest", weights="policy", max_lag=2)
    assert (len(queue), queue.pop(), queue.pop()) == (3, {"n": 3}, {"n": 4})
    client.weights("policy").publish({"w": np.zeros(3)}, version=8)
    assert stats_of(queue)["dropped"]["stale"] == 1  # the last item still knew its version

    tree = {"a": [1, 2.5, None], "b": (b"\xff", "é", np.int16(3))}
    np.testing.assert_equal(dict(client.store("../🙂")), {"cold": np.arange(300), "tree": tree, "steps": 200})

    over = connect(site.address, namespace="over").store()
    assert dict(over) == {"result": 500}
    with pytest.raises(tb.Finished):
        over["more"] = 1
    assert capfd.readouterr().err == ""
