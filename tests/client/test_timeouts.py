"""Every wait ends at its timeout, whatever else the client is doing."""

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client.store.handle import Store
from tests.helpers import PATIENCE, in_thread, numbered, until

CALLS = {
    "finish": lambda client, table: client.finish(timeout=0.1),
    "reset": lambda client, table: client.reset(timeout=0.1),
    "delete": lambda client, table: table.delete(timeout=0.1),
    "stats": lambda client, table: client.stats(timeout=0.1),
    "flush": lambda client, table: table.flush(timeout=0.1),
    "close": lambda client, table: client.close(timeout=0.1),
    "wait": lambda client, table: client.store().wait("k", timeout=0.1),
}


@pytest.mark.system
def test_no_call_waits_out_the_writes_that_a_slow_link_is_draining(connect, proxy):
    """Each write is answered soon, so the broker is never silent, but all of them take 24 s."""

    def attempt(name):
        client = clients[name]
        for table in tables[name]:
            table.insert(numbered(0, 10, 1000))
        with pytest.raises((tb.Timeout, tb.Unavailable)):
            CALLS[name](client, tables[name][0] if name == "delete" else tables[name][-1])

    clients = {name: connect(proxy.address, shm=False) for name in CALLS}
    like = {"n": 0, "obs": np.zeros(1000, np.float32)}
    tables = {name: [clients[name].replay(str(n), capacity=10, like=like) for n in range(60)] for name in CALLS}
    for table in (table for own in tables.values() for table in own):
        table.insert(numbered(0, 1, 1000))
        table.flush()
    proxy.rate = 100_000
    for attempted in [in_thread(attempt, name) for name in CALLS]:
        attempted.result(15)
    proxy.rate = None


def test_a_timeout_of_zero_is_enough_for_writes_that_nothing_holds_up(client):
    table = client.replay("t", capacity=10)
    for n, call in enumerate([table.flush, client.stats, client.finish]):
        table.insert(numbered(n, n + 1))
        call(timeout=0)
    assert len(table) == 3


def test_an_atomic_update_that_always_loses_its_race_times_out(client, monkeypatch):
    monkeypatch.setattr(Store, "_write", lambda *_: False)
    store = client.store()
    calls = in_thread(store.add, "k", np.ones(2), timeout=0), in_thread(store.compare_set, "k", None, 1, timeout=0)
    for call in calls:
        with pytest.raises(tb.Timeout, match="other clients changed key 'k'"):
            call.result(PATIENCE)


def test_a_publish_does_not_wait_out_another_threads(connect, proxy):
    weights, model = connect(proxy.address, shm=False).weights("w"), np.zeros(5_000_000, np.uint8)
    weights.publish(0)
    proxy.stall()
    first = in_thread(weights.publish, model)
    until(lambda: any(proxy.held.values()))
    with pytest.raises(tb.Timeout, match="another thread"):
        weights.publish(model, timeout=0)
    proxy.resume()
    assert first.result(PATIENCE) == 2
