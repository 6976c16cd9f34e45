"""On disk a version costs about its delta, and in memory the journal holds no second model."""

import copy
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest

from tensorbroker.wire import codec, delta
from tests.helpers import posix_only, stats_of, until
from tests.journal.harness import (
    LIMITS,
    Harness,
    crashed,
    disk_bytes,
    files_of,
    flip,
    held,
    records_of,
    recover,
    value_of,
)
from tests.models import LARGE, follows, model, size_of, step
from tests.proxy import REPLIES, REQUESTS, Proxy

WEIGHTS = "weights", "weights"


def patch(harness, tree):
    newest = harness.resource("weights").newest
    changes = delta.encode(newest.values[0], value_of(tree), LIMITS)
    harness.submit("weights.publish", changes, value_of(None), base=newest.stamp)
    harness.engine.turn(0)
    harness.settle()
    assert "error" not in harness.session.replies[harness.last_id].result
    harness.session.confirm([harness.last_id])


def has(engine, version, tree):
    return codec.same(held(engine)[WEIGHTS], (version, tree))


def test_a_version_costs_its_delta_until_the_deltas_outweigh_the_model(path, small_files):
    tree, sizes = model(), []
    with Harness(path) as harness:
        harness.publish(tree)
        harness.settle()
        assert (path / "FORMAT").read_text() == "tensorbroker 1\n"
        first = weakref.ref(harness.resource("weights").newest.values[0])
        for version in range(2, 40):
            written = harness.journal._writer.submitted_bytes
            patch(harness, step(tree, 0.1))
            sizes.append((harness.journal._writer.submitted_bytes - written) / size_of(tree))
            assert has(recover(path)[0], version, tree)
            assert disk_bytes(path) < 2.2 * size_of(tree)
            assert first() is None
    assert (np.median(sizes) < 0.07, sum(size > 1 for size in sizes)) == (True, 1)
    assert (path / "FORMAT").read_text() == "tensorbroker 3\n"


def test_a_chain_that_is_copied_forward_becomes_the_newest_version(path, small_files):
    tree = model()
    with Harness(path) as harness:
        harness.publish(tree)
        for _ in range(3):
            patch(harness, step(tree))
        log = harness.journal._logs["n", *WEIGHTS]
        log._copy_forward({})
        patch(harness, step(tree))
        assert len(log.index.entries) == 2
    assert has(recover(path)[0], 5, tree)


def test_a_whole_version_after_a_restart_frees_the_chain(path, small_files):
    tree = model()
    with Harness(path) as harness:
        harness.publish(tree)
        patch(harness, step(tree, 0.2))
    for version in 3, 5:
        with Harness(path) as harness:
            assert has(harness.engine, version - 1, tree)
            newest = harness.resource("weights").newest
            changes = delta.encode(newest.values[0], value_of(step(tree)), LIMITS)
            assert harness.call("weights.publish", changes, value_of(None), base=newest.stamp)["error"] == "Invalid"
            harness.publish(tree)
            patch(harness, step(tree))
            assert disk_bytes(path) < 1.1 * size_of(tree)
    assert has(recover(path)[0], 6, tree)


def test_a_torn_or_damaged_delta_leaves_the_last_version_before_it(path):
    trees = [model()]
    with Harness(path) as harness:
        harness.publish(trees[0])
        for _ in range(4):
            trees.append(step(copy.deepcopy(trees[-1])))
            patch(harness, trees[-1])
    crashed(path)
    (file,) = files_of(path, "weights")
    records = records_of(file, "change")
    file.write_bytes(file.read_bytes()[: records[4].offset + 500])
    assert has(recover(path)[0], 4, trees[3])
    flip(file, records[2].offset + 500)
    with Harness(path, salvage=True) as harness:
        assert has(harness.engine, 2, trees[1])
        harness.settle()
    assert has(recover(path)[0], 2, trees[1])


def test_format_3_opens_whole(site, connect):
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-3", site.path)
    assert len(records_of(files_of(site.path, "weights")[0], "change")) == 3
    site.start()
    newest, w = connect(site.address, namespace="run").weights("w").subscribe().latest(), np.arange(2000, dtype="i2")
    wanted = {"w": w - np.isin(w % 100, (1, 2, 3)) * np.int16(7), "frozen": np.ones(500), "bias": np.full(2, 3.0)}
    assert (newest.version, newest.meta, codec.same(newest.data, wanted | {"step": 3})) == (3, 3, True)


@posix_only
@pytest.mark.system
def test_deltas_go_on_after_a_broker_is_killed_in_one_or_comes_back_older(site, connect, tmp_path, request):
    site.start()
    request.addfinalizer((proxy := Proxy(site.address)).close)
    weights, tree = connect(proxy.address, shm=False).weights("w"), model(LARGE)
    subscriber = connect(site.address, shm=False).weights("w").subscribe()

    def publish_twice():
        for _ in range(2):
            weights.publish(step(tree), delta=True)
            weights.flush()
            assert follows(subscriber, tree)

    publish_twice()
    older, shot = copy.deepcopy(tree), shutil.copytree(site.path, tmp_path / "older")
    for is_applied in False, True:
        proxy.stall_after(20_000)  # The proxy's reads are smaller than this delta.
        version = weights.publish(step(tree, 0.1), delta=True)
        until(lambda: proxy.held[REQUESTS])
        if is_applied:
            proxy.stall(REPLIES)
            proxy.resume(REQUESTS)
            assert follows(subscriber, tree)
        site.kill()
        proxy.cut()
        proxy.resume()
        site.start()
        weights.flush()
        assert (follows(subscriber, tree), subscriber.version) == (True, version)
        publish_twice()
        assert stats_of(weights)["deltas"] > 0
    site.kill()
    shutil.rmtree(site.path)
    shutil.copytree(shot, site.path)
    site.start()
    assert codec.same(subscriber.latest().data, older)
    publish_twice()
    assert (subscriber.version, stats_of(weights)["deltas"]) == (4, 1)
