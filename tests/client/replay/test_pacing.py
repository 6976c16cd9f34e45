"""Inserts that the rate limiter does not count, and draws that a seed repeats."""

import numpy as np
import pytest

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, total
from tests.episodes import steps
from tests.helpers import PATIENCE, numbered, stats_of, until, until_waiting


@pytest.mark.parametrize("length", [None, 2])
def test_unpaced_items_count_toward_min_size_and_earn_no_samples(client, length):
    replay = client.replay("t", capacity=1000, min_size=20, samples_per_insert=2, slack=8, length=length)
    for _ in range(4):
        replay.stream(2).extend(steps(np.zeros((50, 2))), paced=False)
    replay.flush(timeout=PATIENCE)
    assert (len(replay), total(replay, "balance")) == (400, 0)
    replay.sample(10, timeout=PATIENCE)
    with pytest.raises(tb.Timeout, match="rate limiter"):
        replay.sample(1, timeout=0.01)
    replay.stream().extend(steps(range(20)))
    replay.sample(1, timeout=PATIENCE)


@one_broker
def test_an_unpaced_insert_passes_those_that_the_limiter_holds(client):
    replay = client.replay("t", capacity=1000, samples_per_insert=1, slack=0)
    for start in range(0, 40, 10):
        replay.insert(numbered(start, start + 10))
    until_waiting(replay)
    for start in range(100, 400, 10):
        replay.insert(numbered(start, start + 10), paced=False, timeout=PATIENCE)
    until(lambda: len(replay) == 310)
    assert stats_of(replay)["balance"] == 9


@one_broker
def test_paced_and_unpaced_inserts_keep_their_order_while_nothing_is_held(client):
    replay = client.replay("t", capacity=1000, samples_per_insert=1, slack=1000)
    for n in range(60):
        replay.insert(numbered(n, n + 1), paced=n % 3 == 0)
    assert next(replay.scan(60)).data["n"].tolist() == list(range(60))
    assert stats_of(replay)["balance"] == 19


def drawn(client, name, prefetch, flushes, **settings):
    """What a learner sees that writes between its samples. Flushing changes how its writes share messages."""
    replay, seen = client.replay(name, capacity=40, **settings), []
    (stream := replay.stream()).extend(steps(range(20)), last=np.arange(20) % 7 == 6)
    with replay.batches(6, prefetch=prefetch) as batches:
        for start in range(20, 170, 5):
            seen.append((sample := next(batches)).data["n"].tolist())
            for n in range(start, start + 5):
                stream.add(steps(n), last=n % 7 == 6)
                if flushes:
                    replay.flush()
            if settings.get("alpha"):
                replay.update_priorities(sample.ids, 1e6 / (1 + sample.data["n"].reshape(6, -1)[:, 0]) ** 2)
    return seen


@pytest.mark.parametrize("settings", [{}, {"alpha": 1}, {"length": 3}, {"length": 3, "alpha": 1}], ids=str)
def test_the_same_calls_draw_the_same_items(connect, backend, settings):
    prefetch = 3 if backend == "one broker" else 0
    runs = [drawn(connect(), f"t{run}", prefetch, run == 1, seed=run // 2, **settings) for run in range(3)]
    assert runs[0] == runs[1] != runs[2]


def test_without_a_seed_tables_draw_differently(client):
    assert drawn(client, "a", 0, False) != drawn(client, "b", 0, False)


@one_broker
def test_a_seed_does_not_make_updates_wait_for_the_inserts_that_the_limiter_holds(client):
    replay = client.replay("t", capacity=1000, alpha=1, samples_per_insert=8, slack=0, seed=0)
    replay.insert(numbered(0, 10))
    ids = replay.sample(1).ids
    for _ in range(8):
        replay.insert(numbered(0, 10))
    replay.update_priorities(ids, [2], timeout=5)
    replay.update(ids, {"n": np.array([-1])}, timeout=5)
    until(lambda: stats_of(replay)["updates"] == 2)


@one_broker
def test_unpaced_steps_pass_another_streams_that_are_held_and_stay_in_order_with_their_own(client):
    replay = client.replay("t", capacity=1000, length=2, samples_per_insert=1, slack=0)
    held, free = replay.stream(), replay.stream()
    for start in 0, 4:
        held.extend(steps(range(start, start + 4)))
    until_waiting(replay)
    held.extend(steps([8, 9]), paced=False)
    for start in range(100, 140, 2):
        free.extend(steps([start, start + 1]), paced=False, timeout=PATIENCE)
    free.add(steps(140))
    assert len(replay) == 44
    while len(replay) < 51:
        replay.sample(1)
    assert stats_of(replay)["windows"]["count"] == 9 + 40
