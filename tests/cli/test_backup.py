"""`tensorbroker backup`, of real brokers, and their clients after a restore."""

import contextlib
import errno
import itertools
import os
import signal
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tensorbroker.journal import folder
from tensorbroker.journal.backup_folder import Destination, FolderWriter
from tensorbroker.server.auth import Keyring
from tests.episodes import all_windows, steps
from tests.helpers import (
    PATIENCE,
    Restartable,
    in_thread,
    numbered,
    posix_only,
    start_python,
    stats_of,
    until,
)
from tests.journal.harness import files_of, image
from tests.proxy import REPLIES, Proxy

ODD = "../\x1b[2J\n"
RANDOM = np.random.default_rng(0)
FILM = RANDOM.integers(256, size=(64, 64, 64), dtype=np.uint8)


def backup(path, address, *flags, exit_code=0):
    result = CliRunner().invoke(main, ["backup", str(path), "--connect", address, *flags], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def scanned(replay):
    parts = list(replay.scan(1 << 20))
    figures = stats_of(replay)
    return [(part.ids, part.data) for part in parts], [figures.get(name) for name in ("inserts", "balance")]


def priorities(replay):
    """As bytes, so that NaN equals NaN."""
    found, args = b"", {"op": "replay.scan", "name": replay.name, "start": 0, "count": 1 << 20, "size": 1 << 22}
    while (call := replay._connector.connection.call(args)).result["count"]:
        count, args = call.result["count"], {**args, "start": call.result["next"]}
        found += bytes(call.received[0].view(-(-8 * count // 64) * 64, 8 * count))
    return found


class Stepwise:
    """A backup that goes on only when the test says so."""

    def __init__(self, client, path):
        self._connection, self._numbers, self._path = client._connector.connection, itertools.count(), path
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        self._destination = self._undo.enter_context(Destination(self._path))
        self._writer = self._undo.enter_context(contextlib.closing(FolderWriter(self._path)))
        self.step()  # This is the broker's own volume.
        return self

    def step(self):
        """Returns whether there is more."""
        call = self._connection.call({"op": "broker.backup", "part": next(self._numbers)})
        self._writer.add(call.result, call.received)
        if call.result.get("last"):
            self._writer.finish()
            self._destination.finish(folder.marker_of(self._writer.format))
        return not call.result.get("last")

    def __exit__(self, *_):
        self._undo.close()


@pytest.fixture
def site(vacant_address):
    site = Restartable(vacant_address)
    yield site
    site.broker.close()


def restore(site, path):
    site.kill()
    site.options["data_dir"] = path
    site.start()


@pytest.mark.parametrize("journal", [False, pytest.param(True, marks=pytest.mark.system)])
def test_a_restored_broker_has_all_that_the_live_one_had(site, connect, tmp_path, journal):
    site.options["data_dir"] = tmp_path / "data" if journal else None
    site.start()
    client, ended = connect(site.address), connect(site.address, namespace=ODD)
    limited = client.replay("limited", capacity=101, alpha=0.5, samples_per_insert=1, slack=1000)
    limited.insert(numbered(0, 150), priorities=np.arange(150))
    limited.insert(numbered(0, 5), paced=False)
    limited.update(limited.sample(7).ids, {"n": np.full(7, -1)})
    tables = [limited, client.replay("text", max_bytes=50_000, ragged=["tokens"]), client.replay("bare", capacity=5)]
    tables[1].insert({"text": ["é" * n for n in range(9)], "tokens": [np.arange(n) for n in range(9)]})
    for compress in True, False:
        tables.append(client.replay(f"frames {compress}", capacity=20, frames={"obs": 2}, compress=compress))
        tables[-1].insert({"obs": FILM[np.arange(30)[:, None] + np.arange(4)]})
    windows = client.replay("windows", capacity=9, length=3, pad=True)
    stream = windows.stream(1)
    for n in range(12):
        stream.add(steps([n]), np.array([n == 7]))
    queue, entries = client.queue("q", capacity=9), {"..": "é" * 300, "n": 3, "big": np.arange(1_200_000), "none": None}
    for n in range(5):
        queue.put({"x": np.full(2, n)}, wait=False)
    queue.finish()
    with queue.get():
        pass
    client.store(ODD).set_many(entries)
    client.weights("w").publish({"p": np.ones(2, np.float32)}, meta={"step": 7}, version=5)
    ended.store()["result"] = 1
    ended.finish()
    before = [scanned(table) for table in tables], priorities(limited), all_windows(windows)
    with connect(site.address).queue("q").get():  # It is held, and not acknowledged.
        assert backup(tmp_path / "backup", site.address).startswith(f"wrote {tmp_path / 'backup'}: 10 resources, 9.")
        restore(site, tmp_path / "backup")
        assert stats_of(queue)["size"] == 4
    until(lambda: len(queue) == 3)  # Its consumer may still be reconnecting, and then acknowledges it.
    np.testing.assert_equal(([scanned(table) for table in tables], priorities(limited), all_windows(windows)), before)
    assert [batch["x"].tolist() for batch in queue.batches(1)] == [[[n, n]] for n in range(2, 5)]
    np.testing.assert_equal(dict(client.store(ODD)), entries)
    latest = client.weights("w").subscribe().latest(timeout=PATIENCE)
    assert (latest.version, latest.meta, latest.data["p"].tolist()) == (5, {"step": 7}, [1, 1])
    assert ended.store()["result"] == 1
    with pytest.raises(tb.Finished):
        ended.store()["result"] = 2


def _frames(start, count):
    frames = np.arange(start, start + count)[:, None] + np.arange(2)
    return {
        "n": np.arange(start, start + count),
        "obs": FILM[frames % 64] + (frames // 64).astype("u1")[..., None, None],
    }


def _texts(start, count):
    numbers = range(start, start + count)
    return {"n": np.array(numbers), "text": [f"{n:8}" * (n % 1000) for n in numbers]}


TABLES = {
    "plain": ({"capacity": 5000}, lambda start, count: numbered(start, start + count, 1000)),
    "frames": ({"capacity": 5000, "frames": {"obs": 2}}, _frames),
    "frames by bytes": ({"max_bytes": 20 << 20, "frames": {"obs": 2}}, _frames),
    "raw frames": ({"max_bytes": 20 << 20, "frames": {"obs": 2}, "compress": False}, _frames),
    "text": ({"max_bytes": 20 << 20}, _texts),
    "steps": ({"capacity": 5000, "length": 4}, lambda start, count: numbered(start, start + count, 1000)),
}


@pytest.mark.system
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_that_is_evicted_from_and_updated_meanwhile_is_as_it_was(site, connect, tmp_path, kind):
    site.start()
    (settings, make), starts = TABLES[kind], itertools.count(0, 200)
    table = connect(site.address).replay("t", alpha=1, **settings)
    stream = table.stream(200) if kind == "steps" else None

    def churn(inserts):
        for batch in (make(next(starts), 200) for _ in range(inserts)):
            stream.add(batch, RANDOM.random(200) < 0.05) if stream else table.insert(batch)
        ids = np.append(table.sample(500).ids, table.sample(50).ids + 600)
        table.update_priorities(ids, RANDOM.random(len(ids)))
        table.update(ids, {"n": RANDOM.integers(-9, 0, len(ids))})
        table.flush()

    churn(40)
    before = scanned(table), priorities(table)
    with Stepwise(connect(site.address), tmp_path / "backup") as taken:
        for inserts in itertools.chain([9, 42], itertools.repeat(1)):
            if not taken.step():
                break
            churn(inserts)
    assert next(starts) > 90 * 200
    restore(site, tmp_path / "backup")
    np.testing.assert_equal((scanned(table), priorities(table)), before)
    assert len(files_of(tmp_path / "backup", "replay")) > 3
    churn(40)
    assert stats_of(table)["inserts"] == 80 * 200


@pytest.mark.system
def test_live_clients_carry_on_after_a_restore(site, connect, tmp_path, shm):
    site.start()
    client = connect(site.address, shm=shm)
    table, store, weights = client.replay("t", capacity=99, alpha=1), client.store(), client.weights("w")
    queue, windows = client.queue("q", capacity=9), client.replay("windows", capacity=99, length=2)
    frames, stream = client.replay("frames", capacity=99, frames={"obs": 2}), windows.stream(1)
    subscriber, target = connect(site.address, shm=shm).weights("w").subscribe(), np.zeros(2, int)

    def write(turn):
        table.insert(numbered(10 * turn, 10 * turn + 2))
        frames.insert(_frames(turn, 1))
        for n in range(2):
            stream.add(steps([10 * turn + n]), np.zeros(1, bool))
        store["turn"] = turn
        queue.put(turn)
        assert weights.publish(np.full(2, turn)) == min(turn + 1, 2)

    write(0)
    with Proxy(site.address) as proxy:
        deaf = connect(proxy.address, shm=shm)
        deaf.store()["sum"] = 0
        rows, items = deaf.replay("once", capacity=9), deaf.queue("once", capacity=2)
        rows.insert(numbered(0, 1))
        items.put(0)
        rows.flush()
        proxy.stall(REPLIES)
        retried = [in_thread(deaf.store().add, "sum", 1), in_thread(rows.insert, numbered(1, 2))]
        retried += [in_thread(items.put, 1)]
        until(lambda: (store["sum"], len(client.replay("once")), len(client.queue("once"))) == (1, 2, 2))
        backup(tmp_path / "backup", site.address)
        write(1)
        assert (subscriber.load_into(target, wait=True), store["turn"], store["turn"]) == (2, 1, 1)
        old_ids = next(iter(table.scan(9))).ids
        restore(site, tmp_path / "backup")
        proxy.cut()
        proxy.resume()
        assert [each.result(PATIENCE) for each in retried] == [1, None, None]
        rows.flush()
        assert (store["sum"], len(rows), len(items), store["turn"]) == (1, 2, 2, 0)
    write(2)
    table.update(old_ids, {"n": np.full(4, -1)})
    (part,) = table.scan(9)
    assert (part.data["n"].tolist(), np.isin(part.ids, old_ids).tolist()) == (
        [-1, -1, 20, 21],
        [True, True, False, False],
    )
    assert set(table.sample(200).ids.tolist()) == set(part.ids.tolist())
    assert all_windows(windows) == {(0, 1), (20, 21)}
    np.testing.assert_equal(next(iter(frames.scan(9))).data["obs"], _frames(0, 3)["obs"][::2])
    assert next(queue.batches(2, collate="list")) == [0, 2]
    until(lambda: subscriber.load_into(target) is not None and target[0] == 2)


@pytest.mark.system
@pytest.mark.parametrize("kind", ["replay", "queue", "store"])
def test_a_backup_that_falls_too_far_behind_fails_and_no_write_does(connect, tmp_path, kind):
    with tb.serve(max_memory="128MB") as broker:
        client, block = connect(broker.address, shm=False), np.zeros((1, 1 << 20), np.uint8)
        write = {
            "replay": lambda _: client.replay("r", capacity=105).insert(block),
            "queue": lambda _: client.queue("r", capacity=105, on_full="drop_oldest").put(block),
            "store": lambda n: client.store("r").set_many({str(n): block}),
        }[kind]
        for n in range(105):
            write(n)
        assert len(getattr(client, kind)("r")) == 105
        with Stepwise(connect(broker.address), tmp_path / "backup") as taken:
            taken.step()
            for n in range(105):
                write(n)
            assert len(getattr(client, kind)("r")) == 105
            with pytest.raises(tb.LimitExceeded, match=f"{kind} 'r' of namespace .* changes faster than this backup"):
                taken.step()
        assert not (tmp_path / "backup").exists()
        assert ": 1 resource, 110." in backup(tmp_path / "backup", broker.address)


@pytest.mark.system
def test_a_backup_outlasts_a_broken_link_but_not_a_restart(site, connect, tmp_path):
    site.start()
    table = connect(site.address).replay("t", capacity=9000)
    table.insert(numbered(0, 9000, 1000))
    before = scanned(table)
    with Proxy(site.address) as proxy:
        proxy.cut_after(10 << 20, REPLIES)
        backup(tmp_path / "backup", proxy.address)
        assert proxy.connections == 2
        proxy.stall_after(10 << 20, REPLIES)
        failing = in_thread(backup, tmp_path / "other", proxy.address, "--timeout", "60", exit_code=1)
        until(lambda: proxy.held[REPLIES])
        restore(site, tmp_path / "backup")
        proxy.cut()
        proxy.resume()
        assert "it has restarted" in failing.result(PATIENCE)
    assert not (tmp_path / "other").exists()
    np.testing.assert_equal(scanned(table), before)


@posix_only
@pytest.mark.system
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interrupted_backup_leaves_nothing_that_a_broker_opens(client, proxy, tmp_path, how):
    client.store().set_many({str(n): np.zeros(1 << 17) for n in range(24)})
    proxy.stall_after(16 << 20, REPLIES)
    path = tmp_path / "backup"
    with start_python("-m", "tensorbroker", "backup", path, "--connect", proxy.address, "--timeout", 60) as process:
        until(lambda: proxy.held[REPLIES] and files_of(path, "store"))
        process.send_signal(getattr(signal, how))
        assert process.wait(PATIENCE) == (-9 if how == "SIGKILL" else 130)
    assert path.exists() == (how == "SIGKILL")
    if path.exists():
        with pytest.raises(tb.Error, match="is a backup that is still being written, or was cut short"):
            tb.serve(data_dir=path)
        assert "holds an unfinished backup" in backup(path, proxy.address, exit_code=1)


def test_a_backup_never_overwrites_and_leaves_nothing_when_it_fails(shared_broker, client, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    client.store()["k"] = 1
    (tmp_path / "notes").write_text("mine")
    assert "is not empty" in backup(tmp_path, shared_broker.address, exit_code=1)
    assert "is a file" in backup(tmp_path / "notes", shared_broker.address, exit_code=2)
    (tmp_path / "empty").mkdir()
    before = image(tmp_path)
    monkeypatch.setattr("tensorbroker._posix.write_many", full)
    for name in "empty", "new":
        assert os.strerror(errno.ENOSPC) in backup(tmp_path / name, shared_broker.address, exit_code=1)
    assert image(tmp_path) == before


@pytest.mark.system
def test_each_shard_gets_a_folder_and_one_that_is_down_fails_the_backup(connect, tmp_path, vacant_address):
    with tb.serve() as first, tb.serve() as second:
        table = connect(f"{first.address},{second.address}").replay("t", capacity=100, alpha=1)
        for start in range(0, 60, 6):
            table.insert(numbered(start, start + 6))
        before = scanned(table)
        assert backup(tmp_path / "b", f"{first.address},{second.address}").count(": 1 resource, ") == 2
        backup(tmp_path / "c", f"{first.address},{vacant_address}", "--timeout", "1s", exit_code=1)
    assert not (tmp_path / "c").exists()
    with pytest.raises(tb.Error, match="a backup of several shards"):
        tb.serve(data_dir=tmp_path / "b")
    with (
        tb.serve(data_dir=tmp_path / "b" / "shard-0") as first,
        tb.serve(data_dir=tmp_path / "b" / "shard-1") as second,
    ):
        table = connect([first.address, second.address]).replay("t")
        np.testing.assert_equal(scanned(table), before)
        table.insert(numbered(60, 70))
        ids = np.concatenate([part.ids for part in table.scan(99)])
        table.update_priorities(ids, np.ones(70))
        table.flush()
        assert set(table.sample(5000).ids.tolist()) == set(ids.tolist())
        assert [stats_of(table, shard)["skipped_updates"] for shard in range(2)] == [0, 0]


@pytest.mark.system
def test_a_backup_takes_a_key_and_passes_a_relay(connect, tmp_path):
    key = Keyring(tmp_path / "keys").create()
    with (
        tb.serve(keys=tmp_path / "keys") as broker,
        tb.serve(upstream=broker.address, upstream_key=key, keys=tmp_path / "keys") as relay,
    ):
        connect(broker.address, key=key).weights("w").publish(np.arange(5_000_000))
        until(lambda: stats_of(connect(broker.address, key=key).weights("w"))["version"])
        assert "key" in backup(tmp_path / "backup", relay.address, exit_code=1)
        backup(tmp_path / "backup", relay.address, "--key", str(key))
    with tb.serve(data_dir=tmp_path / "backup") as broker:
        latest = connect(broker.address).weights("w").subscribe().latest(timeout=PATIENCE)
        assert np.array_equal(latest.data, np.arange(5_000_000))


def test_progress_is_printed_where_there_is_no_terminal(shared_broker, client, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["tensorbroker.cli.backup"], "_REPORT_SECONDS", 0)
    client.store().set_many({str(n): np.zeros(1 << 17) for n in range(9)})
    *lines, _ = backup(tmp_path / "b", shared_broker.address).splitlines()
    shares = [int(line.removeprefix(f"{tmp_path / 'b'}: ").partition("%")[0]) for line in lines]
    assert shares == sorted(shares) and shares[-1] == 100 and len(shares) > 3


@pytest.mark.system
def test_a_full_table_of_frames_evicts_little_at_the_first_insert_after_a_restore(broker, connect, tmp_path):
    replay = connect(broker.address).replay("t", capacity=1000, max_bytes=1_000_000, frames={"obs": 2})
    for _ in range(300):
        replay.insert({"obs": RANDOM.integers(256, size=(1, 64, 64), dtype=np.uint8)})
    replay.flush()
    backup(tmp_path / "copy", broker.address)
    with tb.serve(data_dir=tmp_path / "copy") as restored:
        replay = connect(restored.address).replay("t")
        before = len(replay)
        replay.insert({"obs": FILM[:8]})
        replay.flush()
        assert len(replay) > 0.9 * before > 200
