"""Real brokers, stopped or killed, and clients that carry on."""

import os
import re
import stat

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker import _posix
from tensorbroker.core.budget import Budget
from tests.helpers import contents, in_thread, numbered, posix_only, start_python, stats_of, until
from tests.journal.harness import Harness, disk_bytes, image, recover
from tests.proxy import REPLIES, Proxy

either_way = pytest.mark.parametrize("how", ["stop", "kill"])

FILM = np.random.default_rng(0).integers(4, size=(2000, 16, 16), dtype=np.uint8) * 60


def stacks(start, stop):
    n = np.arange(start, stop)
    return {"n": n, "obs": FILM[n[:, None] + np.arange(4)], "next_obs": FILM[n[:, None] + np.arange(1, 5)]}


def collector(replay):
    """Each item's id and its chance of being drawn, by its `n`."""
    size, seen = len(replay), {}
    while len(seen) < size:
        s = replay.sample(8 * size)
        if "next_obs" in s.data:
            assert all((s.data[name] == FILM[s.data["n"][:, None] + np.arange(4) + at]).all() for at, name in FRAMED)
        pairs = zip(s.ids.tolist(), s.probabilities.tolist(), strict=True)
        seen.update(zip(s.data["n"].tolist(), pairs, strict=True))
    return seen


FRAMED = list(enumerate(["obs", "next_obs"]))


def chances(replay):
    return [chance for _, (_, chance) in sorted(collector(replay).items())]


@either_way
def test_tables_keep_their_items_ids_chances_and_eviction_order(site, client, how):
    frames = {"obs": 2, "next_obs": 2}
    tables = {
        client.replay("plain", capacity=100): numbered,
        client.replay("prioritized", capacity=100, alpha=0.5): numbered,
        client.replay("by bytes", max_bytes=2000): numbered,
        client.replay("frames", capacity=100, frames=frames, alpha=0.5): stacks,
        client.replay("raw frames", capacity=100, frames=frames, compress=False): stacks,
        client.replay("frames by bytes", max_bytes=60_000, frames=frames): stacks,
    }
    for table, items in tables.items():
        for start in range(0, 450, 9):
            table.insert(items(start, start + 9), np.arange(1, 10) if table.settings["alpha"] else None)
            table.flush()
    before = [(collector(table), table.settings) for table in tables]
    assert all(50 < len(items) < 450 for items, _ in before)
    site.restart(how)
    assert [(collector(client.replay(t.name)), client.replay(t.name).settings) for t in tables] == before

    for (table, items), (old, _) in zip(tables.items(), before, strict=True):
        table.insert(items(450, 480))
        table.flush()
        now = collector(table)
        assert sorted(now) == list(range(min(now), 480))
        assert min(old) < min(now) < 450
        assert {number - n for n, (number, _) in now.items()} == {old[449][0] - 449}


@either_way
def test_priorities_survive_and_ids_from_before_update_the_right_items(site, client, how):
    replay = client.replay("t", capacity=4, alpha=1.0)
    replay.insert(numbered(0, 3), [1, 2, 3])
    replay.flush()
    ids = {n: number for n, (number, _) in collector(replay).items()}
    replay.update_priorities([ids[1]], [4])
    replay.insert(numbered(3, 4), [8])
    replay.flush()
    site.restart(how)
    assert chances(replay) == pytest.approx(np.array([1, 4, 3, 8]) / 16)

    replay.insert(numbered(4, 5))  # at the highest priority from before
    replay.flush()
    replay.update_priorities([ids[0], ids[2]], [7, 5])  # the first has just been evicted
    replay.flush()
    assert chances(replay) == pytest.approx(np.array([4, 5, 8, 8]) / 25)


@either_way
def test_the_limiter_goes_on_from_its_balance(site, client, how):
    replay = client.replay("t", capacity=100, min_size=5, samples_per_insert=2, slack=10)
    replay.insert(numbered(0, 10))
    replay.sample(21)  # owed 10, so now 11 ahead
    if how == "kill":
        until(lambda: recover(site.path)[0].namespaces.popitem()[1].resources["replay", "t"].sampled == 21)
    site.restart(how)
    assert len(replay) == 10
    with pytest.raises(tb.Timeout, match="11 samples ahead"):
        replay.sample(1, timeout=0)
    replay.insert(numbered(10, 11))
    assert len(replay.sample(1).ids) == 1


@either_way
def test_queues_the_store_and_weights_survive(site, client, connect, how):
    big = np.arange(1_500_001)  # more than a chunk
    small = {"empty": np.zeros((0, 2)), "odd": np.arange(3, dtype=np.int8), "tree": [1, ("é", None)]}
    for shm in True, False:
        connect(site.address, shm=shm).store().set_many(
            {f"{shm} big": big, f"{shm}": small, f"{shm} mid": big[:99_999]}
        )
    queue, store, weights = client.queue("q", capacity=4), client.store(), client.weights("w")
    for item in "done", "leased", big, "last":
        queue.put(item)
    assert queue.pop() == "done"
    until(lambda: len(queue) == 3)
    store["gone"] = store["overwritten"] = 1
    store["overwritten"] = 2
    del store["gone"]
    if _posix.HAS_SHARED_MEMORY:
        store.shared("volatile", like=np.zeros(3))
    weights.publish({"w": big})
    weights.publish({"w": big + 1}, version=7, meta={"loss": 0.5})
    with queue.get() as item:
        assert item == "leased"
        site.restart(how)
        client = connect(site.address)
        assert client.queue("q").settings["capacity"] == 4
        assert len(client.queue("q")) == 3  # leases are not kept
    until(lambda: len(queue) == 2)  # but an acknowledgement from before still counts

    queue, store, newest = client.queue("q"), client.store(), client.weights("w").subscribe().latest()
    queue.put("new")
    np.testing.assert_equal([queue.pop() for _ in range(3)], [big, "last", "new"])
    expected = {
        f"{shm}{key}": v for shm in (True, False) for key, v in ((" big", big), ("", small), (" mid", big[:99_999]))
    }
    np.testing.assert_equal(dict(store), {**expected, "overwritten": 2})
    np.testing.assert_equal((newest.version, newest.meta, newest.data), (7, {"loss": 0.5}, {"w": big + 1}))
    assert weights.publish({"w": big}) == 8


def test_a_subscriber_does_not_load_the_same_version_again(site, client):
    weights, target = client.weights("w"), {"w": np.zeros(2)}
    weights.publish({"w": np.ones(2)})
    subscriber = weights.subscribe()
    assert subscriber.load_into(target, wait=True) == 1
    site.restart()
    client.stats()
    with pytest.raises(tb.Timeout):
        subscriber.load_into(target, wait=True, timeout=0.2)
    weights.publish({"w": np.full(2, 2.0)})
    assert subscriber.load_into(target, wait=True) == 2


def test_finish_reset_and_delete_survive_a_kill(site, connect):
    site.start()
    for name in "finished", "reset", "deleted":
        with connect(site.address, namespace=name) as client:
            handles = client.replay("t", capacity=9), client.queue("q", capacity=9), client.store(), client.weights("w")
            handles[0].insert(numbered(0, 3))
            handles[1].put(1)
            handles[2]["k"] = 1
            handles[3].publish({"w": 1})
            if name == "deleted":
                for handle in handles:
                    handle.delete()
                client.replay("t", capacity=5).insert(numbered(7, 9))
            else:
                client.finish()
            if name == "reset":
                client.reset()
    site.restart()
    finished, deleted = (connect(site.address, namespace=name) for name in ("finished", "deleted"))
    namespaces = finished.stats()["namespaces"]
    assert "reset" not in namespaces
    assert [kind for kind in ("replay", "queue", "store", "weights") if namespaces["deleted"][kind]] == ["replay"]
    assert contents(deleted.replay("t", capacity=5)) == [7, 8]
    assert (finished.store()["k"], finished.queue("q").pop()) == (1, 1)
    with pytest.raises(tb.Finished):
        finished.queue("q").put(2)


def test_writes_whose_replies_a_kill_swallowed_are_applied_once(site, client, connect):
    queue, store, weights = client.queue("q", capacity=9), client.store(), client.weights("w")
    replay = client.replay("t", capacity=9, like={name: column[0] for name, column in numbered(0, 1).items()})
    doomed = client.store("doomed")
    doomed["k"] = "old"
    with Proxy(site.address) as proxy:
        far = connect(proxy.address, shm=False)
        far_replay, far_queue, far_store = far.replay("t"), far.queue("q"), far.store()
        far_weights, far_doomed = far.weights("w"), far.store("doomed")
        far_queue.put("first")  # a handle's first write may wait for a reply before it is sent
        far_store.add("n", 1)
        far_weights.publish({"w": 0})
        far_replay.insert(numbered(0, 1))
        far_replay.flush()
        proxy.stall(REPLIES)
        deleting = in_thread(far_doomed.delete)  # first, since it would wait for the insert
        until(lambda: not len(doomed))
        calls = [
            deleting,
            in_thread(lambda: (far_replay.insert(numbered(1, 3)), far_replay.flush())),
            in_thread(far_queue.put, "item"),
            in_thread(far_store.add, "n", 5),
            in_thread(far_weights.publish, {"w": 1}),
        ]
        until(lambda: len(replay) == 3)
        until(lambda: len(queue) == 2)
        until(lambda: store["n"] == 6)
        weights.subscribe().latest(min_version=2)
        doomed["k"] = "new"
        assert not any(call.done() for call in calls)
        site.kill()
        proxy.cut()
        proxy.resume()
        site.start()
        assert [call.result() for call in calls][3:] == [6, 2]
    assert (contents(replay), len(queue), store["n"], doomed["k"]) == ([0, 1, 2], 2, 6, "new")
    assert stats_of(weights)["version"] == 2


def test_odd_names_are_ordinary_and_none_reaches_the_file_system(site, client, connect, tmp_path):
    names = ["../x", "/", "..", "CON", "a", "A", "two\nlines", "🙂", "nul\0", "x" * 200, "FORMAT", "removed:a"]
    for n, name in enumerate(names):
        client.store(name)[name] = n
        client.queue(name, capacity=1).put(n)
        client.weights(name).publish({"n": n})
        client.replay(name, capacity=1).insert(numbered(n, n + 1))
        assert contents(client.replay(name)) == [n]
    with connect(site.address, namespace="../🙂\n") as other:
        other.store("a")["a"] = "apart"
        other.finish()
    site.restart()
    for n, name in enumerate(names):
        assert dict(client.store(name)) == {name: n}
        assert client.weights(name).subscribe().latest().data == {"n": n}
        assert [client.queue(name).pop()] == contents(client.replay(name)) == [n]
    assert connect(site.address, namespace="../🙂\n").store("a")["a"] == "apart"
    assert client.stats()["namespaces"]["../🙂\n"]["finished"]
    assert list(tmp_path.iterdir()) == [site.path]
    for item in site.path.rglob("*"):
        assert re.fullmatch(r"FORMAT|[a-z]+-[0-9a-f]{16}|\d{8}\.(log|pri)", item.name)


def test_a_second_broker_is_refused_and_the_first_goes_on(site, client):
    client.store()["k"] = 1
    with pytest.raises(tb.Error, match=re.escape(f"another broker (pid {site.broker.pid}) is using {site.path}")):
        tb.serve(data_dir=site.path)
    assert client.store().add("k") == 2


def test_data_that_does_not_fit_the_memory_limit_stops_the_start_and_stays(site, path):
    with Harness(path) as harness:
        harness.insert(0, 1, capacity=10_000_000)
    before = image(path)
    with pytest.raises(tb.LimitExceeded, match="does not fit this broker"):
        site.start(max_memory="64MB", salvage=True)
    assert image(path) == before


@posix_only
def test_the_folder_is_private_whatever_the_umask(path, small_files):
    umask = os.umask(0)
    try:
        with Harness(path) as harness:
            for n in range(30):
                harness.insert(n, n + 1, capacity=30)
    finally:
        os.umask(umask)
    for item in path, *path.rglob("*"):
        assert stat.S_IMODE(item.stat().st_mode) == (0o700 if item.is_dir() else 0o600)


def test_a_kill_in_the_middle_of_recovery_is_harmless(site, path, connect):
    with Harness(path) as harness:
        for n in range(3):
            harness.insert(n, n + 1, capacity=9)
    before = image(path)
    stall_at_the_first_rows = """if True:
        import sys, time
        from tensorbroker.journal.table import TableRecovery
        from tensorbroker.config.options import configure
        from tensorbroker.server.broker import Server
        TableRecovery.apply = lambda *_, **__: (print("recovering", flush=True), time.sleep(600))
        Server(configure(bind="tcp://127.0.0.1:0", http="127.0.0.1:0", data_dir=sys.argv[1]))
    """
    with start_python("-c", stall_at_the_first_rows, path) as process:
        assert process.stdout.readline() == "recovering\n"
    assert image(path) == before
    site.start()
    assert contents(connect(site.address, namespace="n").replay("replay")) == [0, 1, 2]


@pytest.mark.system
def test_single_steps_of_frames_take_no_more_than_twice_their_memory(site, client):
    film = np.random.default_rng(0).integers(256, size=(4004, 64, 64), dtype=np.uint8)
    replay = client.replay("t", capacity=2000, frames={"obs": 2})
    for n in range(4000):
        replay.insert({"n": np.array([n]), "obs": film[None, n : n + 4]})
        replay.flush()
    assert disk_bytes(site.path) <= 2 * stats_of(replay)["stored_bytes"]
    site.restart()
    sample = replay.sample(1000).data
    assert len(replay) == 2000
    assert (sample["obs"] == film[sample["n"][:, None] + np.arange(4)]).all()


def test_data_that_an_older_release_counted_lower_keeps_the_room_that_it_had_until_it_goes():
    budget = Budget(1000)
    budget.charge(1500, "store")
    budget.credit = 700
    budget.fix_credit()
    assert budget.free == 200
    budget.charge(-400, "store")
    assert budget.free == 200
    budget.charge(-1100, "store")
    assert budget.free == 1000
