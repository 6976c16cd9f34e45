"""What each choice leaves after a power cut, on a disk that keeps only what was synced."""

import errno
import os
import stat

import pytest

import tensorbroker as tb
from tests.helpers import posix_only
from tests.journal.harness import Harness, held, recover, restore

pytestmark = [posix_only, pytest.mark.usefixtures("small_files")]


class Platter:
    """Each file's bytes and each folder's entries, as they were when it was last synced."""

    def __init__(self, path):
        self.path, self.synced, self.failing = path, {}, False
        self._pinned = []  # so that no inode is used twice

    def fsync(self, descriptor):
        if self.failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        status = os.fstat(descriptor)
        self._pinned.append(os.dup(descriptor))
        if stat.S_ISDIR(status.st_mode):
            entries = {name: os.stat(name, dir_fd=descriptor) for name in os.listdir(descriptor)}  # noqa: PTH208
            self.synced[status.st_ino] = {name: found.st_ino for name, found in entries.items()}
        else:
            (file,) = (file for file in self.path.rglob("*") if file.stat().st_ino == status.st_ino)
            self.synced[status.st_ino] = file.read_bytes()

    def close(self):
        for descriptor in self._pinned:
            os.close(descriptor)

    def after_a_power_cut(self):
        synced, files = dict(self.synced), {}
        for volume, inode in synced.get(self.path.stat().st_ino, {}).items():
            if not volume.startswith(("FORMAT", "STOPPED")):
                files[volume] = None
                files |= {f"{volume}/{name}": synced.get(file, b"") for name, file in synced.get(inode, {}).items()}
        return held(recover(restore(files, self.path.with_name(os.urandom(8).hex())))[0])


@pytest.fixture
def platter(path, monkeypatch):
    platter = Platter(path)
    monkeypatch.setattr(os, "fsync", platter.fsync)
    yield platter
    platter.close()


def work(harness, rounds):
    for n in range(rounds):
        yield harness.set({"hot": bytes([n]) * 900, f"cold {n % 4}": n})
        yield harness.insert(n, n + 1, [n + 1], width=50, capacity=6, alpha=1.0)
        yield harness.publish(bytes([n]) * 3000) if n % 5 < 4 else harness.call("weights.delete")


def test_always_loses_nothing_that_was_acknowledged(path, platter):
    with Harness(path, fsync="always") as harness:
        for result in work(harness, 12):
            assert "error" not in result
            assert platter.after_a_power_cut() == harness.held


def test_second_leaves_a_folder_that_opens_and_soon_has_everything(path, platter):
    with Harness(path, fsync="second") as harness:
        for _ in work(harness, 12):
            platter.after_a_power_cut()
        harness.turn_until(lambda: platter.after_a_power_cut() == harness.held)


def test_second_syncs_at_a_clean_stop(path, platter):
    with Harness(path, fsync="second") as harness:
        list(work(harness, 1))
    assert platter.after_a_power_cut() == harness.held


def test_never_leaves_it_to_the_system(path, platter):
    with Harness(path) as harness:
        list(work(harness, 6))
    assert list(platter.synced) == [(path / "FORMAT").stat().st_ino]


def test_always_acknowledges_nothing_that_it_could_not_sync(path, platter):
    with Harness(path, fsync="always") as harness:
        harness.set({"a": 1})
        platter.failing = True
        assert harness.set({"a": 2})["error"] == "Unavailable"
        platter.failing = False
        harness.settle()
        assert "error" not in harness.set({"a": 3})


@pytest.mark.parametrize("fsync", ["second", "always"])
def test_a_real_broker_takes_the_choice(site, connect, fsync):
    site.start(fsync=fsync)
    client = connect(site.address)
    client.store()["k"] = 1
    assert client.stats()["broker"]["journal"]["fsync"] == fsync
    site.kill()
    (namespace,) = recover(site.path)[0].namespaces.values()
    assert list(namespace.resources["store", "default"].entries) == ["k"]


def test_a_choice_without_a_folder_is_refused():
    with pytest.raises(tb.Invalid, match="--fsync needs --data-dir"):
        tb.serve(fsync="always")
