"""Backups of an engine that changes between any two parts, with parts of a few hundred bytes."""

import random
import time

import pytest

from tensorbroker.journal import backup, snapshots
from tensorbroker.journal.backup import Backup
from tensorbroker.journal.backup_folder import Destination, FolderWriter
from tensorbroker.journal.folder import marker_of
from tensorbroker.wire import header
from tests.journal.harness import Harness, held, recover

TABLE = {"capacity": 60, "alpha": 1.0}


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(backup, "CHUNK", 1)
    monkeypatch.setattr(snapshots, "CHUNK", 400)
    monkeypatch.setattr(snapshots, "SMALLEST_FILE", 100)
    monkeypatch.setattr(snapshots, "STEP", 6)
    monkeypatch.setattr("os.fsync", lambda _: None)


def take(harness, path, between=lambda part: None, covers=lambda _: True):
    """Returns the last part."""
    taken = Backup(harness.engine, [harness.session], covers, lambda: None, time.time())
    with Destination(path) as destination:
        writer, part = FolderWriter(path), {}
        while not part.get("last"):
            reply = taken.next_part()
            writer.add(part := header.unpack(header.pack(reply.result)), reply.values)
            between(part)
        writer.finish()
        writer.close()
        destination.finish(marker_of(writer.format))
    return part


class Churn:
    def __init__(self, harness, seed):
        self.harness, self.random, self.count = harness, random.Random(seed), 0
        self.moves = self.insert, self.update, self.set, self.remove, self.put, self.consume, self.publish

    def __call__(self, moves):
        for _ in range(moves):
            self.random.choice(self.moves)()

    def numbers(self, most):
        self.count += (count := self.random.randint(1, most))
        return range(self.count - count, self.count)

    def insert(self):
        numbers = self.numbers(self.random.choice((3, 3, 3, 90)))
        self.harness.insert(numbers.start, numbers.stop, [n + 1 for n in numbers], **TABLE)

    def update(self):
        end = self.harness.resource("replay").inserted
        self.harness.update([end - self.random.randint(1, 60) for _ in range(8)], [self.random.random()] * 8)

    def set(self):
        self.harness.set({f"k{self.random.randrange(40)}": n for n in self.numbers(9)})

    def remove(self):
        self.harness.call("store.remove", key=None if self.random.random() < 0.05 else f"k{self.random.randrange(40)}")

    def put(self):
        self.harness.put_run(self.numbers(9), capacity=100_000)

    def consume(self):
        if ready := self.harness.resource("queue").items.ready_count:
            ids = self.harness.call("queue.get", count=min(ready, self.random.randint(1, 7)))["items"]
            self.harness.call("queue.settle", **{self.random.choice(("ack", "ack", "unused", "other")): ids})

    def publish(self):
        self.harness.publish(self.numbers(1)[0])


def filled(harness, seed=0):
    churn = Churn(harness, seed)
    for move in churn.insert, churn.set, churn.put, churn.publish:
        for _ in range(10):
            move()
    return churn


@pytest.mark.parametrize("journal", [True, False], ids=["journal", "no journal"])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(2, 20))])
def test_each_resource_is_as_it_was_when_its_turn_came(path, tmp_path, seed, journal):
    with Harness(path) as harness:
        harness.journal.keeps_values = journal  # Without it, inserts are staged and a queue's runs are cut.
        if not journal:
            harness.engine.context.change_log = type(harness.journal).__base__()
        churn, expected = filled(harness, seed), {}

        def between(part):
            harness.resource("replay").catch_up()
            if (kind := part.get("volume", "broker").split("-")[0]) != "broker":
                expected[kind, kind] = harness.held.get((kind, kind))
            churn(3)

        take(harness, tmp_path / "backup", between)
        assert not any(each.watchers for each in (harness.resource("store"), harness.resource("queue").items))
        assert not harness.resource("replay").storage.watchers
    assert len(expected) == 4
    assert held(recover(tmp_path / "backup")[0]) == {key: value for key, value in expected.items() if value}


def test_a_resource_that_is_removed_before_it_is_whole_is_left_out_and_so_is_its_successor(path, tmp_path):
    with Harness(path) as harness:
        filled(harness)
        before = harness.held

        def between(part):
            if part.get("volume", "").startswith("store"):
                harness.call("namespace.reset")
                filled(harness, seed=1)

        last = take(harness, tmp_path / "backup", between)
    assert sorted(kind for _, kind, _ in last["missed"]) == ["queue", "store", "weights"]
    engine, recovery = recover(tmp_path / "backup")
    assert held(engine) == {("replay", "replay"): before["replay", "replay"]}
    assert (len(recovery.volumes), recovery.garbage) == (2, [])


def test_a_receipt_is_kept_exactly_if_its_write_is(path, tmp_path):
    with Harness(path) as harness:
        filled(harness)
        kept, is_copied = [], False

        def between(part):
            nonlocal is_copied
            is_copied |= part.get("volume", "").startswith("store")
            harness.submit("store.add", key="sum", amount=1)
            harness.submit("store.len")
            kept.extend([harness.last_id - 1] * (not is_copied))

        harness.submit("queue.delete", name="absent")
        kept.append(harness.last_id)
        take(harness, tmp_path / "backup", between)
    engine, recovery = recover(tmp_path / "backup")
    assert sorted(receipt[1] for found in recovery.volumes for receipt in found.receipts) == kept
    assert held(engine)["store", "store"]["sum"] == len(kept) - 1 > 1


def test_nothing_of_a_namespace_that_is_not_covered_is_in_the_backup(path, tmp_path):
    with Harness(path) as harness:
        harness.set({"k": 1})
        harness.session.namespace = harness.session.id = "secret"
        harness.set({"k": 2})
        harness.submit("queue.delete")
        harness.call("namespace.finish")
        take(harness, tmp_path / "all")
        take(harness, tmp_path / "some", covers=lambda name: name == "n")
    counts = [
        sum(file.read_bytes().count(b"secret") for file in (tmp_path / name).rglob("*.log")) for name in ("all", "some")
    ]
    assert counts == [4, 0]
    assert held(recover(tmp_path / "some")[0]) == {("store", "store"): {"k": 1}}


def test_ids_leap_at_each_restore_and_never_at_a_restart(path, tmp_path):
    def ids(harness):
        table = harness.resource("replay")
        reply = table.peek(0, 100)
        return reply.values[0].frames[0].view("i8").tolist()

    known, lost = [], []
    for turn in range(4):
        with Harness(path) as harness:
            harness.insert(0, 25, [1] * 25, **TABLE)
            assert ids(harness)[:-25] == known[-35:]
            known = ids(harness)
            assert known == sorted(set(known) - set(lost))
        with Harness(path) as harness:
            assert ids(harness) == known
            origin = harness.resource("replay").origin
            harness.update(
                [each - origin for each in (*known, *lost, origin - 1)],
                [turn + 2] * len(known) + [99] * (len(lost) + 1),
            )
            assert {mass for _, mass in harness.held["replay", "replay"]} == {turn + 2}
            take(harness, path := tmp_path / str(turn))
            harness.insert(0, 25, [1] * 25, **TABLE)
            assert ids(harness)[-26:] == list(range(known[-1], known[-1] + 26))
            lost += ids(harness)[-25:]
            assert len(harness.resource("replay").leaps) == min(turn, 3)
