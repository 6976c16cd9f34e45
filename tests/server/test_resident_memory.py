"""The broker's resident size follows what it counts."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import until
from tests.peer import Peer, layout

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs glibc")]

MEMORY = 60_000_000


def resident(broker):
    status = Path(f"/proc/{broker.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


def fill_with_small_values(peer, kind):
    """Sends many requests at a time, since a client would wait for each."""
    value = [layout("<i8", 4), 32, None]
    for start in range(0, 10**6, 200):
        for n in range(start, start + 200):
            fields = {"keys": [f"key {n}"]} if kind == "store" else {"version": n, "timeout": 0}
            op = "store.set" if kind == "store" else "queue.put"
            last = peer.post(op, bytes(32), name="x", values=[value], **fields)
        replies = []
        while sum(1 + len(reply.get("done", ())) for reply in replies) < 200:
            replies.append(peer.receive())
        peer.send({"op": "note", "confirm": list(range(last - 199, last + 1))})
        if any("error" in reply for reply in replies):
            return


@pytest.mark.parametrize("journal", [False, True], ids=["plain", "journal"])
@pytest.mark.parametrize("kind", ["store", "queue"])
def test_small_values_take_about_what_they_count_and_give_it_back(connect, namespace, tmp_path, kind, journal):
    with tb.serve(max_memory=MEMORY, data_dir=tmp_path if journal else None) as broker:
        client = connect(broker.address)
        len(client.queue("x", capacity=10**6, weights="w", max_lag=1))
        before = resident(broker)
        with Peer(broker.address, namespace) as peer:
            peer.greet()
            fill_with_small_values(peer, kind)
        assert 0.6 * MEMORY < resident(broker) - before < 1.25 * MEMORY
        client.reset()
        until(lambda: resident(broker) - before < 0.7 * MEMORY)  # Python keeps any arena that still holds an object.


def test_a_drained_queue_leaves_no_holes_that_a_table_cannot_use(connect):
    with tb.serve(max_memory=MEMORY) as broker:
        client = connect(broker.address, shm=False)
        queue = client.queue("q", capacity=10**6)
        before = len(queue) + resident(broker)
        with contextlib.suppress(tb.Timeout):
            for n in range(10**6):
                queue.put(np.ones(200_000, np.uint8), timeout=0)
                if n % 20 == 0:
                    client.store()[str(n)] = np.ones(70_000, np.uint8)
        for _ in range(len(queue)):
            queue.pop()
        until(lambda: resident(broker) - before < 0.3 * MEMORY)


@pytest.mark.parametrize("settings", [{}, {"frames": {"obs": 1}}], ids=["plain", "frames"])
def test_a_recovered_table_is_freed_by_its_deletion(connect, tmp_path, vacant_address, settings):
    client, options = connect(vacant_address, shm=False), {"bind": vacant_address, "data_dir": tmp_path}
    table = client.replay("t", capacity=1000, **settings)
    with tb.serve(**options):
        table.insert({"obs": np.random.default_rng(0).integers(0, 256, (1000, MEMORY // 1000), np.uint8)})
        table.flush()
    with tb.serve(**options) as broker:
        before = resident(broker)
        table.delete()
        until(lambda: before - resident(broker) > 0.8 * MEMORY)
