"""No segment outlives its users, and those of a killed broker are swept by the next."""

import os
import signal
import stat
from pathlib import Path

import pytest

import tensorbroker as tb
from tensorbroker.client import borrower
from tests.helpers import start_script, until
from tests.shm.helpers import block, die, linux_only, mark_of, pool_of, run_until_killed
from tests.shm.routes import ROUTES

pytestmark = linux_only


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    """Where this test's brokers keep their segments. None is borrowed ahead, so they can be counted."""
    monkeypatch.setattr(borrower, "_STREAM", 0)
    monkeypatch.setenv("TENSORBROKER_SHM_DIR", str(tmp_path))
    return tmp_path


def segments(root):
    return [path for path in root.glob("*/*") if path.name.isdecimal()]


def mappings(root):
    return Path("/proc/self/maps").read_text().count(str(root))


def test_a_broker_keeps_its_segments_private_and_removes_them_when_it_stops(root, broker, connect):
    connect(broker.address).store()["k"] = block(1)
    (segment,) = segments(root)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (segment.parent, segment)] == [0o700, 0o600]
    broker.close()
    assert list(root.iterdir()) == []


def test_a_broker_whose_parent_is_killed_removes_its_segments(root):
    script = """
        import numpy as np, tensorbroker as tb
        tb.connect(tb.serve().address).store()["k"] = np.zeros(1 << 20)
        print("ready")
        input()
    """
    with start_script(script) as parent:
        assert parent.stdout.readline() == "ready\n"
        assert segments(root)
    until(lambda: not list(root.iterdir()))


def test_the_next_start_sweeps_a_killed_brokers_segments_and_nothing_else(root, broker, connect):
    store = connect(broker.address).store()
    store["k"] = block(1)
    (root / "tensorbroker-notes").mkdir()
    others = set(root.iterdir())
    with tb.serve() as victim:
        connect(victim.address).store()["k"] = block(2)
        os.kill(victim.pid, signal.SIGKILL)
    assert len(segments(root)) == 2
    with tb.serve():
        assert len(segments(root)) == 1
    assert set(root.iterdir()) == others
    assert mark_of(store["k"]) == 1


def test_a_producer_killed_inside_reserve_leaks_nothing(root, broker, connect):
    client = connect(broker.address)

    def produce():
        with client.queue("q", capacity=1).reserve(like=block(0)):
            die()

    run_until_killed(produce)
    until(lambda: not segments(root))
    assert pool_of(client) == {"segments": 0, "bytes": 0, "created": 1}
    assert client.stats()["broker"]["bytes"] == 0


def test_a_killed_consumer_leaks_none_of_the_results_that_it_kept(root, broker, connect):
    queue = connect(broker.address).queue("q", capacity=4)

    def consume():
        kept = [queue.pop() for _ in range(4)]
        assert (len(queue), len(segments(root))) == (0, len(kept))
        die()

    for mark in range(4):
        queue.put(block(mark))
    run_until_killed(consume)
    until(lambda: not segments(root))


def test_a_closed_client_keeps_only_the_mappings_of_results_that_are_held(root, broker, connect):
    with connect(broker.address) as client:
        for route in ROUTES:
            route(client)(block(1))
        held = client.store()["k"]
        assert mappings(root) > 1
    until(lambda: mappings(root) == 1)
    del held
    assert mappings(root) == 0


@pytest.mark.system
def test_idle_segments_are_unlinked_and_unmapped(root, connect):
    with tb.serve(lease=3) as broker:
        client = connect(broker.address)
        queue = client.queue("q", capacity=8)
        for mark in range(8):
            queue.put(block(mark))
        client.reset()
        assert len(segments(root)) == 8
        until(lambda: not segments(root) and not mappings(root))
