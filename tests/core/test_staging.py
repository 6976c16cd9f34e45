"""Small inserts are written to a table together, and nobody can tell."""

import numpy as np
import pytest

from tensorbroker.core.replay import staging
from tensorbroker.core.replay.table import Table
from tests.core.harness import Harness, outcome


def table_of(harness):
    return harness.engine.namespaces["n"].resources["replay", "t"]


def state_of(harness):
    stats, table = table_of(harness).stats(harness.now), table_of(harness)
    numbers = np.arange(table.storage.first, table.storage.end)
    items = table.storage.rows(numbers % table.storage.slots).columns[0]
    return (
        stats["size"],
        stats["inserts"],
        stats["mean_age"],
        items.tolist(),
        table.selector.masses_of(numbers).tolist(),
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_table_is_as_if_each_insert_had_been_written_at_once(seed, monkeypatch):
    def run():
        rng, harness, states = np.random.default_rng(seed), Harness(capacity=40, alpha=0.5), []
        harness.insert(1, [9.0])
        for _ in range(60):
            count = int(rng.integers(1, 30))
            priorities = rng.choice([0.0, -0.0, 0.5, rng.exponential(9)], count) if rng.random() < 0.7 else None
            assert outcome(harness.insert(count, priorities)) == "done"
            states.append((table_of(harness).size, table_of(harness).inserted))
            harness.now += 1
            if rng.random() < 0.2:
                states.append(state_of(harness))
        return states

    together = run()
    monkeypatch.setattr(staging, "_LARGEST", 0)
    assert together == run()


def test_many_inserts_are_one_write_which_a_sample_does_not_overtake(monkeypatch):
    harness, writes, append = Harness(capacity=100), [], Table.append
    monkeypatch.setattr(Table, "append", lambda *args, **options: writes.append(1) or append(*args, **options))
    for _ in range(10):
        harness.insert(2)
    assert set(harness.sample(1000)[3].tolist()) == set(range(20))
    assert len(writes) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_a_bad_priority_fails_only_its_own_insert(bad):
    harness = Harness(capacity=10, alpha=1)
    requests = [harness.insert(2, [1.0, priority]) for priority in (1.0, bad, 1e308)]
    assert list(map(outcome, requests)) == ["done", "Invalid", "done"]
    assert state_of(harness)[3] == [0, 1, 4, 5]


def test_the_limiter_counts_what_is_staged():
    harness = Harness(capacity=100, samples_per_insert=1, slack=4)
    assert [outcome(harness.insert(3)) for _ in range(3)] == ["done", "done", "waiting"]


def test_what_is_staged_is_bounded():
    harness = Harness(capacity=1000)
    for number in range(100):
        harness.insert(1, name=f"table {number}")
    for _ in range(100):
        harness.insert(1)
    tables = harness.engine.namespaces["n"].resources.values()
    assert sum(table.inserted > table.storage.end for table in tables) == 32
    assert table_of(harness).storage.end == 64
