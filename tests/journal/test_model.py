"""Random work against a plain model, with a crash before each thing that the journal does to the disk."""

import copy
import os
import random
import shutil
import threading

import pytest

from tensorbroker import _posix
from tests.journal.harness import Harness, held, image, recover, restore

pytestmark = pytest.mark.usefixtures("small_files")

STORE, QUEUE, WEIGHTS, TABLE = ((kind, kind) for kind in ("store", "queue", "weights", "replay"))
CAPACITY = 40

seeds = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(1, 6))])


class Model:
    """Each step changes `state`, and asks the same of a harness."""

    def __init__(self, seed):
        self.rng, self.state, self.inserted = random.Random(seed), {}, 0

    @property
    def held(self):
        return copy.deepcopy({key: value for key, value in self.state.items() if value})

    def step(self, harness, steps):
        if self.state.get("finished"):
            return self.reset(harness)
        return getattr(self, self.rng.choice(steps))(harness)

    def blob(self):
        return self.rng.randbytes(self.rng.choice([0, 5, 300, 300, 2500]))

    def set(self, harness):
        entries = {f"k{int(self.rng.expovariate(0.3))}": self.blob() for _ in range(self.rng.randint(1, 2))}
        self.state.setdefault(STORE, {}).update(entries)
        return harness.set(entries)

    def remove(self, harness):
        if keys := list(self.state.get(STORE, ())):
            del self.state[STORE][key := self.rng.choice(keys)]
            return harness.call("store.remove", key=key)
        return self.set(harness)

    def put(self, harness):
        if "finished queues" in self.state:
            return self.delete(harness, QUEUE)
        self.state.setdefault(QUEUE, []).append(item := self.blob())
        return harness.put(item)

    def put_run(self, harness):
        if "finished queues" in self.state:
            return self.ack(harness)
        numbers = [self.rng.getrandbits(60) for _ in range(self.rng.choice([1, 2, 5]))]
        self.state.setdefault(QUEUE, []).extend(numbers)
        return harness.put_run(numbers)

    def finish_queue(self, harness):
        if len(self.state.get(QUEUE, ())) < 6:
            return self.put_run(harness)
        self.state["finished queues"] = ["queue"]
        return harness.call("queue.finish")

    def ack(self, harness):
        if len(items := self.state.get(QUEUE, ())) > 2:
            del items[position := self.rng.choice([0, -1, -1, -1, -1, -1, -1])]
            return harness.ack(position)
        return self.put(harness)

    def publish(self, harness):
        self.state[WEIGHTS] = self.state.get(WEIGHTS, (0,))[0] + 1, self.blob()
        return harness.publish(self.state[WEIGHTS][1])

    def insert(self, harness):
        start, count = self.inserted, self.rng.choice([1, 1, 1, 1, 1, 7, 7, CAPACITY + 5])
        priorities, self.inserted = [self.rng.random() for _ in range(count)], start + count
        self.state[TABLE] = [*self.state.get(TABLE, ()), *enumerate(priorities, start)][-CAPACITY:]
        return harness.insert(start, self.inserted, priorities, capacity=CAPACITY, alpha=1.0)

    def update(self, harness):
        if items := self.state.get(TABLE):
            new = {n: self.rng.random() for n in range(self.inserted - 2 * CAPACITY, self.inserted, 3)}
            self.state[TABLE] = [(n, new.get(n, old)) for n, old in items]
            return harness.update(list(new), list(new.values()))
        return self.insert(harness)

    def delete(self, harness, key=None):
        key = key or self.rng.choice([STORE, QUEUE, WEIGHTS, TABLE])
        self.state.pop(key, None)
        if key == QUEUE:
            self.state.pop("finished queues", None)
        self.inserted *= key != TABLE
        return harness.call(f"{key[0]}.delete")

    def finish(self, harness):
        self.state["finished"] = True
        return harness.call("namespace.finish")

    def reset(self, harness):
        self.state, self.inserted = {}, 0
        return harness.call("namespace.reset")


MIXES = {
    "store": ["set", "set", "set", "remove"],
    "queue": ["put", "put_run", *["ack"] * 7] * 2 + ["finish_queue"],
    "weights": ["publish"],
    "table": ["insert", "update"],
    "all": ["set", "remove", "put", "ack", "publish", "insert", "update"] * 2 + ["delete", "delete", "finish"],
}
MIXES["all"] += "put_run", "finish_queue"


@pytest.fixture
def crashes(monkeypatch, path):
    """Collects the folder as it is before each call by which the journal's thread changes it."""
    images = []

    def watched(call):
        def watcher(*args, **kwargs):
            if threading.current_thread().name == "tensorbroker-journal" and (files := image(path)) not in images[-1:]:
                images.append(files)
            return call(*args, **kwargs)

        return watcher

    for module, name in (_posix, "write_many"), *((os, name) for name in ("unlink", "rename", "replace", "rmdir")):
        monkeypatch.setattr(module, name, watched(getattr(module, name)))
    return images


@seeds
@pytest.mark.parametrize("mix", MIXES)
def test_a_crash_anywhere_leaves_a_request_done_with_its_receipt_or_not_done_at_all(path, crashes, mix, seed):
    model, scratch = Model(seed), path.with_name("crashed")
    with Harness(path) as harness:
        for _ in range(40):
            before = model.held
            assert "error" not in model.step(harness, MIXES[mix])
            acknowledged = len(crashes) + 1  # the next image may have been in the making
            harness.settle()
            for index, files in enumerate(crashes):
                engine, recovery = recover(restore(files, scratch))
                receipts = {receipt[1] for volume in recovery.volumes for receipt in volume.receipts}
                applied = index >= acknowledged or harness.last_id in receipts
                assert held(engine) in ([model.held] if applied else [before, model.held])
                shutil.rmtree(scratch)
            crashes.clear()
            assert held(recover(path)[0]) == model.held


@pytest.mark.parametrize("mix", ["store", "weights", "table"])
def test_a_write_that_is_recovered_is_never_without_its_receipt(path, crashes, mix):
    model, scratch = Model(0), path.with_name("crashed")
    with Harness(path) as harness:
        for _ in range(25):
            before = model.held
            reply = getattr(model, MIXES[mix][0])(Unconfirming(harness))
            harness.turn_until(lambda reply=reply: not reply.held)
            harness.settle()
            for files in *crashes, image(path):
                engine, recovery = recover(restore(files, scratch))
                receipts = {receipt[1] for volume in recovery.volumes for receipt in volume.receipts}
                assert (harness.last_id in receipts) == (held(engine) != before)
                shutil.rmtree(scratch)
            crashes.clear()


@pytest.mark.parametrize("retried", [False, pytest.param(True, marks=pytest.mark.system)])
def test_a_crash_anywhere_leaves_a_run_s_receipt_saying_how_much_of_it_is_in(path, crashes, retried):
    """The queue has room for three, so the run comes in as its first items are acknowledged."""
    numbers, scratch, counts = list(range(12)), path.with_name("crashed"), set()
    with Harness(path) as harness:
        harness.put_run(numbers, capacity=3, via=harness.submit)
        request_id = harness.last_id
        while harness.held:
            harness.ack(*range(min(2, len(harness.held[QUEUE]))))
            harness.settle()
    for files in crashes.copy():
        engine, recovery = recover(restore(files, scratch))
        results = [result for volume in recovery.volumes for _, _, _, result in volume.receipts]
        applied, there = results[-1].get("partial", len(numbers)) if results else 0, held(engine).get(QUEUE, [])
        assert there == numbers[applied - len(there) : applied]
        counts.add(applied)
        if retried and applied < len(numbers):
            with Harness(scratch) as harness:
                harness.put_run(numbers, capacity=3, via=harness.submit, id=request_id)
                taken = []
                while harness.held:
                    taken.append(harness.held[QUEUE][0])
                    harness.ack(0)
            assert taken == there + numbers[applied:]
        shutil.rmtree(scratch)
    assert counts == {0, 3, 5, 7, 9, 11, 12}


class Unconfirming(Harness):
    """A view of a harness whose client never hears the replies."""

    def __init__(self, harness):
        self.call = harness.submit


@pytest.mark.parametrize("mix", MIXES)
def test_work_goes_on_from_a_crash_anywhere(path, crashes, mix):
    """Each run starts from a crash in the last, often one in its own start or in the tidying."""
    model, pick = Model(1), random.Random(2)
    for run in range(15):
        with Harness(path) as harness:
            assert harness.held == model.held
            for _ in range(run % 3 * 4):
                model.step(harness, MIXES[mix])
                del crashes[:]
            harness.settle()
        survivor = pick.choice([*crashes[1:], image(path)])
        shutil.rmtree(path)
        restore(survivor, path)
        crashes.clear()


@seeds
@pytest.mark.parametrize("mix", MIXES)
def test_long_runs_and_clean_stops_keep_everything(path, mix, seed):
    model = Model(seed)
    for _ in range(6):
        with Harness(path) as harness:
            assert harness.held == model.held
            assert not harness.recovery.torn
            for _ in range(60):
                assert "error" not in model.step(harness, MIXES[mix])


def test_a_salvage_that_is_cut_short_anywhere_can_be_run_again(path, crashes):
    model = Model(3)
    with Harness(path) as harness:
        for _ in range(12):
            model.step(harness, MIXES["store"] + MIXES["table"])
    for volume in path.glob("*-*"):
        first = min(volume.glob("*.log"))
        first.write_bytes(b"T" + first.read_bytes()[1:])  # the file header: no data is lost
    crashes.clear()
    with Harness(path, salvage=True):
        pass
    assert len(crashes) > 10
    for index, files in enumerate(crashes[::4]):
        again = restore(files, path.with_name(f"crashed-{index}"))
        with Harness(again, salvage=True):
            pass
        assert held(recover(again)[0]) == model.held
        assert len(list((again / "damaged").iterdir())) == 3
