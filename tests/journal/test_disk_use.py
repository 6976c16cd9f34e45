"""The folder stays within twice the live data, plus a fixed amount, which is a few files: here of 2 KB."""

import pytest

from tests.helpers import posix_only
from tests.journal.harness import Harness, disk_bytes, files_of, held, recover

FIXED = 8 * 2048


@pytest.fixture
def harness(path, small_files):
    with Harness(path) as harness:
        yield harness
    assert held(recover(path)[0]) == harness.held


def peak(harness, step, count):
    sizes = []
    for n in range(count):
        assert "error" not in step(n)
        if n % 7 == 0:
            harness.settle()
            sizes.append(disk_bytes(harness.journal.path))
    return max(sizes)


@pytest.mark.parametrize("alpha", [0.0, 0.6])
@pytest.mark.parametrize(("rows", "inserts"), [(1, 900), (50, 50), (300, 15), (3000, 3)])
def test_a_table_that_turns_over(harness, rows, inserts, alpha):
    used = peak(
        harness, lambda n: harness.insert(n * rows, (n + 1) * rows, width=10, capacity=300, alpha=alpha), inserts
    )
    assert used <= 2 * 300 * 48 + FIXED


@pytest.mark.parametrize("count", [1, 500])
def test_a_table_that_only_has_its_priorities_updated(harness, count):
    harness.insert(0, 1000, capacity=1000, alpha=1.0)
    used = peak(harness, lambda n: harness.update(range(n, n + count), [n] * count), 500)
    assert used <= 2 * harness.resource("replay").storage.stored_bytes + FIXED


def test_a_table_that_is_only_sampled(harness):
    harness.insert(0, 10, capacity=10)

    def sample(n):
        harness.journal.tick(n)
        return harness.call("replay.sample", count=1, beta=0)

    assert peak(harness, sample, 500) <= FIXED


@pytest.mark.parametrize("size", [500, 5000])
def test_a_store_with_one_key_that_changes_among_many_that_do_not(harness, size):
    for n in range(20):
        harness.set({f"cold {n}": b"\xff" * size})
    assert peak(harness, lambda n: harness.set({"hot": b"\xfe" * size}), 200) <= 2 * 21 * size + FIXED


def test_a_counter(harness):
    assert peak(harness, lambda n: harness.call("store.add", key="steps", amount=1), 500) <= FIXED


def test_a_queue_whose_oldest_item_is_never_acknowledged(harness):
    harness.put(b"\xff" * 500)
    assert peak(harness, lambda n: harness.put(b"\xfe" * 500) | harness.ack(1), 200) <= 2 * 500 + FIXED


def test_weights_keep_only_the_newest_version(harness):
    assert peak(harness, lambda n: harness.publish(b"\xff" * 50_000), 15) <= 50_000 + FIXED


def test_a_store_that_is_cleared_gives_its_disk_back(harness):
    harness.set({f"k{n}": b"\xff" * 5000 for n in range(20)})
    harness.call("store.remove")
    harness.settle()
    assert disk_bytes(harness.journal.path) <= FIXED


def test_what_is_deleted_leaves_nothing_behind(harness):
    assert peak(harness, lambda n: harness.put(b"\xff" * 5000) | harness.call("queue.delete"), 100) <= FIXED
    harness.settle()
    assert not list(harness.journal.path.glob("queue-*"))


@posix_only
def test_large_values_that_live_on_are_moved_forward_without_a_copy(harness):
    harness.set({"cold": b"\xff" * 50_000})
    (first,) = files_of(harness.journal.path, "store")
    with first.open("rb"):  # held open, so that its inode cannot be reused
        inode = first.stat().st_ino
        peak(harness, lambda n: harness.set({"hot": b"\xfe" * 1000}), 100)
        harness.settle()
        assert not first.exists()
        assert inode in [file.stat().st_ino for file in files_of(harness.journal.path, "store")]
