"""The memory that the remains of runs keep alive stays within a bound."""

import random

import numpy as np
import pytest

from tensorbroker.core.blocks import Allowance, Blocks
from tensorbroker.core.chores import Chores
from tensorbroker.core.queue.items import Items
from tensorbroker.core.queue.runs import Run
from tensorbroker.wire.value import Value

STRIDE, ROWS, ALLOWED = 64, 32, 8192
BLOCK = STRIDE * ROWS

sources = pytest.mark.parametrize("shared", [False, True], ids=["socket", "segment"])


class Store:
    """One queue's items. Each row is filled with its id."""

    def __init__(self, shared, allowance=None):
        self.blocks, self._shared, self._end = Blocks(16 * ALLOWED, allowance), shared, 0
        self.items = Items(self.blocks, by_version=False)

    def add_block(self):
        """A segment arrives as two runs, whose values both start where it does."""
        memory, name = np.arange(self._end, self._end + ROWS).repeat(STRIDE // 8).view(np.uint8).copy(), str(self._end)
        for start, stop in ((0, BLOCK // 2), (BLOCK // 2, BLOCK)) if self._shared else ((0, BLOCK),):
            value = Value(b"", stop, [memory[:stop]], name if self._shared else None)
            self.items.add(run := Run(value, b"form", (stop - start) // STRIDE, start, STRIDE, STRIDE, None, self._end))
            self._end += run.count

    def hold(self, count):
        return self.items.grant(count, ("client", None))

    def consume(self, count):
        for run in self.hold(count):
            self.items.remove(run)

    def pinned(self):
        frames = (run.value.frames[0] for run in self.items.runs.values())
        return sum({id(root): len(root) for root in (getattr(frame, "base", frame) for frame in frames)}.values())

    def check(self):
        for run in self.items.runs.values():
            assert np.frombuffer(run.rows(), np.int64)[:: STRIDE // 8].tolist() == [*range(run.id, run.id + run.count)]
        allowed = ALLOWED * (4 if self._shared else 1)
        assert self.pinned() <= self.items.count * STRIDE * 4 / 3 + allowed


@sources
def test_one_kept_item_of_each_block_does_not_pin_them_all(shared):
    store = Store(shared)
    for _ in range(100):
        store.add_block()
        store.consume(5)
        store.hold(1)
        store.consume(ROWS - 6)
        store.check()
    assert store.items.count == 100


@sources
def test_a_queue_that_flows_copies_nothing(shared, monkeypatch):
    monkeypatch.setattr(Run, "detach", lambda _: pytest.fail("a run was copied"))
    store = Store(shared)
    for _ in range(100):
        store.add_block()
    while store.items.count:
        store.consume(3)
    assert store.blocks.waste == 0


@sources
@pytest.mark.parametrize("ending", ["drained", "deleted"])
def test_random_work_stays_within_the_bound_and_leaves_nothing_counted(shared, ending):
    store, choices, held = Store(shared), random.Random(1), []
    for _ in range(200):
        store.add_block()
        held += store.hold(choices.randint(1, 3))
        store.consume(choices.randint(1, 2 * ROWS))
        if choices.random() < 0.6:
            choices.choice([store.items.put_back, store.items.remove])(held.pop(choices.randrange(len(held))))
        store.check()
    if ending == "drained":
        for run in list(store.items.runs.values()):
            store.items.remove(run)
    else:
        store.items.dispose(chores := Chores())
        while chores:
            chores.step()
    assert (store.blocks.waste, store.blocks._blocks) == (0, {})


def test_whoever_overdraws_a_common_allowance_copies_out_its_own():
    allowance = Allowance(ALLOWED)
    modest, greedy = Store(False, allowance), Store(False, allowance)
    for store in modest, *[greedy] * 100:
        store.add_block(), store.hold(1), store.consume(ROWS - 1)
    assert modest.pinned() == BLOCK and modest.blocks.waste + greedy.blocks.waste <= ALLOWED
    greedy.check()
