"""Today's broker serves all that a released broker had acknowledged, from the folder that it left."""

import contextlib
from types import SimpleNamespace

import pytest

import tensorbroker as tb
from tests.helpers import posix_only, until

pytestmark = [pytest.mark.system, posix_only]

TABLES = ["uniform", "evicting", "prioritized", "frames", "raw frames"]


@pytest.fixture(scope="module", params=["stop", "kill"])
def journal(request, release, released_interpreter, tmp_path_factory):
    """A released broker filled this folder, and then stopped cleanly or was killed."""
    folder = tmp_path_factory.mktemp("journal") / "data"
    updated = request.param == "stop"  # A crash may lose the last second's priority updates.
    with release.serve("--data-dir", folder) as broker:
        for ending in "finish", "reset":
            with released_interpreter.connect(broker.address, namespace=ending) as client:
                client.run("store.add", "steps", 5)
                client.run(f"namespaces.{ending}")
        with released_interpreter.connect(broker.address) as client:
            ids = fill(client, updated)
        getattr(broker, request.param)()
        assert (broker.process.returncode == 0) == (request.param == "stop")
    return SimpleNamespace(folder=folder, ids=ids, updated=updated)


def fill(client, updated):
    """This function writes every kind of resource, and returns the ids of each table."""
    ids = {}
    for table in TABLES:
        client.run("tables.write", table)
        ids[table] = client.run("tables.check", table)
    if updated:
        client.run("tables.update", ids["prioritized"])
    client.run("queues.put", [0, 1, 100, 2])
    client.run("queues.pop", [0])
    until(lambda: client.run("queues.length") == 3)
    client.run("store.write")
    client.run("store.add", "steps", 2**70)
    client.run("weights.publish", 1)
    client.run("weights.publish", 2, True)
    return ids


@pytest.fixture(scope="module")
def reopened(current, journal):
    with current.serve("--data-dir", journal.folder) as broker:
        yield broker


@pytest.fixture
def open_namespace(current_interpreter, reopened):
    with contextlib.ExitStack() as clients:
        yield lambda name: clients.enter_context(current_interpreter.connect(reopened.address, namespace=name))


@pytest.fixture
def client(open_namespace):
    return open_namespace("default")


@pytest.mark.parametrize("table", TABLES)
def test_a_table_keeps_its_items_ids_and_priorities(client, journal, table):
    assert client.run("tables.check", table, journal.updated) == journal.ids[table]


def test_a_queue_keeps_the_items_that_were_not_acknowledged(client):
    assert client.run("queues.length") == 3
    client.run("queues.put", [3])
    client.run("queues.pop", [1, 100, 2, 3])


def test_stores_keep_their_values_and_counters(client):
    client.run("store.check")
    assert client.run("store.add", "steps", 1) == 2**70 + 1


def test_weights_keep_their_newest_version_and_count_on(client):
    client.run("weights.check", 2, True)
    client.run("weights.publish", 3)


def test_namespaces_stay_finished_or_reset(open_namespace):
    assert open_namespace("finish").run("errors.write") == "Finished"
    assert open_namespace("reset").run("store.add", "steps", 1) == 1


def test_a_folder_that_filled_the_releases_memory_opens_under_the_same_limit(release, tmp_path):
    script = """
        import sys, numpy as np, tensorbroker as tb
        with tb.connect(sys.argv[1]) as client:
            client.replay("t", capacity=1000).insert(np.ones((1, 1000)))
            client.replay("t").flush()
            try:
                for start in range(0, 10**6, 100):
                    client.store().update({str(n): n for n in range(start, start + 100)})
            except tb.LimitExceeded:
                print(len(client.store()))
    """
    flags = "--data-dir", tmp_path / "data", "--max-memory", "10MB"
    with release.serve(*flags) as broker:
        count = int(release.run_script(script, broker.address).stdout)
        broker.stop()
    with tb.serve(data_dir=tmp_path / "data", max_memory="10MB") as broker, tb.connect(broker.address) as client:
        assert (len(client.store()), len(client.replay("t"))) == (count, 1)
        assert client.stats()["broker"]["bytes"] > 10_000_000
        del client.store()["1"]
        client.store()["0"] = 1  # A write that takes no more room is not refused.
