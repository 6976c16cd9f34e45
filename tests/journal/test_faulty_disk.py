"""A disk that is full, that fails, or that is slow."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import threading
import types

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tensorbroker import _posix
from tests.helpers import PATIENCE, contents, numbered, until
from tests.journal.harness import Harness, files_of, held, recover, value_of

STORE = "store", "store"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def disk(monkeypatch):
    """Reports `free` bytes, and fails the writes of more than `longest` bytes, halfway."""
    disk, write = types.SimpleNamespace(free=1 << 40, longest=1 << 40, running=threading.Event()), _posix.write_many

    def write_many(descriptor, buffers):
        assert disk.running.wait(PATIENCE)
        if sum(map(len, buffers)) <= disk.longest:
            return write(descriptor, buffers)
        if len(buffers) > 2:
            return write(descriptor, [buffers[0]])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    disk.running.set()
    monkeypatch.setattr(_posix, "write_many", write_many)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    return disk


def test_with_no_room_writes_are_refused_unapplied_and_what_frees_room_is_not(path, disk):
    with Harness(path) as harness:
        for result in (
            harness.set({"a": 1, "b": 2}),
            harness.put("item"),
            harness.publish(1),
            harness.insert(0, 2, capacity=9),
        ):
            assert "error" not in result
        before, disk.free = harness.held, 0
        harness.journal.tick(0)
        for result in harness.set({"a": 3}), harness.put("more"), harness.publish(2), harness.insert(2, 3):
            assert result["error"] == "LimitExceeded"
            assert "the disk is full" in result["message"]
            assert str(path) in result["message"]
        assert harness.held == before
        assert "error" not in harness.call("replay.sample", count=1, beta=0)
        for result in harness.ack(0), harness.call("store.remove", key="a"), harness.call("weights.delete"):
            assert "error" not in result
        disk.free = 1 << 30
        harness.journal.tick(0)
        assert "error" not in harness.set({"c": 3})
    assert held(recover(path)[0]) == {STORE: {"b": 2, "c": 3}, ("replay", "replay"): [(0, 1), (1, 1)]}


def test_priorities_that_had_no_room_are_written_once_there_is(path, disk):
    with Harness(path) as harness:
        harness.insert(0, 2, [1, 1], capacity=9, alpha=1.0)
        disk.free = 0
        harness.journal.tick(0)
        assert "error" not in harness.update([1], [5])
        harness.settle()
        assert held(recover(path)[0]) != harness.held
        disk.free = 1 << 30
        harness.journal.tick(1)
        harness.settle()
        assert held(recover(path)[0]) == {("replay", "replay"): [(0, 1), (1, 5)]}


def test_a_write_that_fails_halfway_is_not_acknowledged_and_is_finished_later(path, disk, caplog):
    with Harness(path) as harness:
        harness.set({"a": 1})
        disk.longest = 0
        unknown, refused = harness.set({"b": b"\xff" * 999}), harness.set({"c": 3})
        assert (unknown["error"], refused["error"]) == ("Unavailable", "LimitExceeded")
        assert os.strerror(errno.ENOSPC) in refused["message"]
        assert os.strerror(errno.ENOSPC) in harness.journal.stats()["error"]
        assert "error" not in harness.call("store.get", keys=["a"])
        engine, recovery = recover(path)
        assert (held(engine), len(recovery.torn)) == ({STORE: {"a": 1}}, 1)

        disk.longest = 1 << 30
        harness.settle()
        assert "error" not in harness.set({"d": 4})
    assert list(held(recover(path)[0])[STORE]) == ["a", "b", "d"]
    assert len(caplog.messages) == 2


def test_a_broker_stops_and_starts_on_a_disk_that_takes_nothing(path, disk):
    with Harness(path) as harness:
        harness.set({"a": 1})
        disk.longest = 0
        harness.set({"b": b"\xff" * 999})
    with Harness(path) as harness:
        assert "error" not in harness.call("store.get", keys=["a"])
    assert held(recover(path)[0]) == {STORE: {"a": 1}}


def test_deleting_the_resource_whose_write_is_stuck_frees_its_files(path, disk):
    with Harness(path) as harness:
        disk.longest = 1000
        assert harness.put(b"\xff" * 5000)["error"] == "Unavailable"
        assert "error" not in harness.call("queue.delete")
        harness.settle()
        assert not files_of(path, "queue")
        assert "error" not in harness.set({"a": 1})


def test_no_reply_shows_a_change_before_it_is_written_and_other_resources_do_not_wait(path, disk):
    with Harness(path) as harness:
        harness.put("item")
        harness.settle()
        disk.running.clear()
        replies = [harness.submit("store.set", value_of(1), keys=["a"]), harness.submit("store.get", keys=["a"])]
        replies.append(harness.submit("weights.publish", value_of(1), value_of(None)))
        harness.journal.turn()
        assert all(reply.held for reply in replies)
        assert not harness.journal.effects  # nor is the version announced
        assert harness.call("queue.len") == {"len": 1}
        disk.running.set()
        harness.turn_until(lambda: not any(reply.held for reply in replies))


def attempt(write, *args):
    with contextlib.suppress(tb.LimitExceeded):
        write(*args)
        return True


@linux_only
def test_a_real_broker_whose_files_cannot_grow_serves_reads_and_resumes(site, client):
    import resource

    store, replay = client.store(), client.replay("t", capacity=9)
    store["a"] = 1
    replay.insert(numbered(0, 3))
    replay.flush()
    unlimited = resource.prlimit(site.broker.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(site.broker.pid, resource.RLIMIT_FSIZE, (4096, unlimited[1]))
    with pytest.raises(tb.Unavailable, match="cannot write to the disk"):
        store["b"] = np.zeros(1000)
    with pytest.raises(tb.LimitExceeded, match="cannot write to the disk"):
        store["c"] = 1
    assert (store["a"], contents(replay)) == (1, [0, 1, 2])
    resource.prlimit(site.broker.pid, resource.RLIMIT_FSIZE, unlimited)
    until(lambda: attempt(store.add, "d"))
    site.restart()
    assert (sorted(store), store["d"]) == (["a", "b", "d"], 1)


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 16 MB, in a mount namespace that ends with the test."""
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && read _'
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    command = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as holder:
        if (said := holder.stdout.readline()) != b"mounted\n":
            pytest.skip(f"cannot mount a tmpfs: {said.decode().strip()}")
        yield type(tmp_path)(f"/proc/{holder.pid}/root{tmp_path}")


@pytest.mark.system
@linux_only
def test_a_disk_that_really_fills(small_disk, site, connect):
    site.path = small_disk / "data"
    site.start()
    client = connect(site.address)
    queue, store, count = client.queue("q", capacity=1000), client.store(), 0
    store["k"] = "kept"
    while attempt(queue.put, np.full(50_000, count)):
        count += 1
    assert 35 < count < 42
    site.restart()
    assert (len(queue), store["k"]) == (count, "kept")
    assert [queue.pop()[0] for _ in range(20)] == list(range(20))
    until(lambda: attempt(queue.put, np.full(50_000, count)))

    with contextlib.suppress(OSError):  # somebody else takes every byte
        (small_disk / "hog").write_bytes(bytes(16 << 20))
    with pytest.raises((tb.LimitExceeded, tb.Unavailable), match="disk"):
        store["large"] = np.zeros(50_000)
    site.restart()
    assert store["k"] == "kept"
    (small_disk / "hog").unlink()
    until(lambda: attempt(store.add, "n"))
    site.restart()
    assert [queue.pop()[0] for _ in range(len(queue))] == list(range(20, count + 1))


@pytest.mark.system
@linux_only
@pytest.mark.parametrize("filler", ["the broker", "another program"])
@pytest.mark.parametrize("kind", ["queue", "store"])
def test_emptying_a_resource_of_tiny_entries_frees_a_full_disk(small_disk, site, connect, filler, kind):
    site.path = small_disk / "data"
    (small_disk / "hog").write_bytes(bytes(13 << 20))
    site.start()
    client, count = connect(site.address), 0
    queue, store = client.queue("q", capacity=10**6), client.store()
    write = queue.put if kind == "queue" else lambda n: store.update({str(n): n})
    while count < (10**6 if filler == "the broker" else 8000) and attempt(write, count):
        count += 1
    if filler == "another program":
        with contextlib.suppress(OSError):
            (small_disk / "more").write_bytes(bytes(16 << 20))
    if kind == "queue":
        with queue.batches(1, prefetch=64, collate="list") as batches:
            assert [next(batches)[0] for _ in range(count)] == list(range(count))
    elif filler == "the broker":
        for n in range(count):
            del store[str(n)]
    else:
        store.clear()
    until(lambda: attempt(write, -1))
    site.restart("stop")
    assert len(queue) + len(store) == 1


def test_acknowledgements_that_had_no_room_are_recorded_once_there_is(path, disk):
    with Harness(path) as harness:
        for item in range(3):
            harness.put(item)
        disk.free = -(1 << 20)  # Even the margin is gone.
        harness.journal.tick(0)
        assert "error" not in harness.ack(1)
        assert held(recover(path)[0]) == {("queue", "queue"): [0, 1, 2]}
        disk.free = 1 << 30
        harness.journal.tick(1)
        harness.settle()
        assert held(recover(path)[0]) == {("queue", "queue"): [0, 2]}


@linux_only
@pytest.mark.parametrize("fsync", ["never", "second"])
def test_many_resources_hold_few_descriptors(path, fsync):
    before = psutil.Process().num_fds()
    with Harness(path, fsync) as harness:
        for value in range(2):
            for name in map(str, range(100)):
                harness.set({str(value): value}, name=name)
        assert psutil.Process().num_fds() - before < 80
    assert held(recover(path)[0]) == {("store", str(n)): {"0": 0, "1": 1} for n in range(100)}


@pytest.mark.system
@linux_only
@pytest.mark.parametrize("way_out", ["one large acknowledgement", "a reset of many stores"])
def test_a_large_record_that_frees_space_may_use_the_margin(small_disk, site, connect, way_out):
    site.path = small_disk / "data"
    site.start()
    client = connect(site.address)
    queue = client.queue("q", capacity=10**6)
    for n in range(5000 if "acknowledgement" in way_out else 1200):
        queue.put(bytes(200)) if "acknowledgement" in way_out else client.store(str(n)).add("k")
    with contextlib.suppress(OSError):
        (small_disk / "hog").write_bytes(bytes(16 << 20))
    if "acknowledgement" in way_out:
        with queue.batches(5000, collate="list") as batches:
            next(batches)
    else:
        client.reset()
    until(lambda: attempt(client.store().add, "n"))
    site.restart()
    assert len(queue) == 0
