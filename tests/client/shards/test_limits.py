"""`min_size` and `samples_per_insert` are the whole table's."""

import itertools

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client.shards.shard_stats import ShardStats
from tests.client.shards.helpers import figures
from tests.helpers import PATIENCE, in_thread, numbered


def test_min_size_counts_all_shards_and_a_timeout_gives_the_total(client, join):
    replay = client.replay("t", capacity=100_000, min_size=200)
    batches, waiting = replay.batches(4, timeout=0.01), in_thread(join().replay("t").sample, 4)
    replay.insert(numbered(0, 199))
    with pytest.raises(tb.Timeout, match="holds 199 of min_size 200 on its 3 shards; last insert"):
        replay.sample(1, timeout=0)
    with pytest.raises(tb.Timeout, match="of min_size 200"):
        next(batches)
    assert not waiting.done()
    replay.insert(numbered(199, 200))
    assert len(replay.sample(5, timeout=0).ids) == 5
    assert len(waiting.result(PATIENCE).ids) == 4
    assert 0 in figures(replay, "size")


def test_learners_are_held_by_the_total_even_with_prefetch(client):
    replay = client.replay("t", capacity=100_000, min_size=10, samples_per_insert=4, slack=0)
    replay.insert(numbered(0, 20))
    batches = replay.batches(16, prefetch=8, timeout=0.05)
    for _ in range(3):
        next(batches)
    with pytest.raises(tb.Timeout, match="over its 3 shards, its learners are 8 samples ahead"):
        next(batches)
    assert sum(figures(replay, "samples")) == 48


def test_writers_are_held_without_a_learner_and_told_the_total(client):
    replay = client.replay("t", capacity=100_000, min_size=600, samples_per_insert=1, slack=600)
    with pytest.raises(tb.Timeout, match=r"over its 3 shards, its learners are about \d+ samples behind.*slack 600"):
        for _ in range(100):
            replay.insert(numbered(0, 100), timeout=0.05)
    assert 1200 <= len(replay) <= 1500


@pytest.mark.parametrize("way", ["flush", "close"])
def test_a_shard_past_its_share_holds_no_writer_that_the_whole_table_would_admit(join, way):
    client = join()
    replay = client.replay("t", capacity=100_000, min_size=64, samples_per_insert=1, slack=0)
    for n in range(0, 64, 16):
        replay.insert(numbered(n, n + 16))
    (replay.flush if way == "flush" else client.close)(timeout=PATIENCE)
    assert sorted(figures(join().replay("t"), "size")) == [0, 0, 64]


@pytest.mark.parametrize("slack", [0, 200])
def test_the_ratio_holds_with_no_deadlock_when_one_shard_has_all_the_mass(join, slack):
    settings = {"capacity": 100_000, "alpha": 1, "min_size": 50, "samples_per_insert": 2, "slack": slack}
    learner = join()

    def write():
        replay = join().replay("t", **settings)
        for _ in range(40):
            replay.insert(numbered(0, 25), np.full(25, 1e-9))
        replay.flush()

    def learn():
        return sum(len(sample.ids) for sample in join().replay("t").batches(32))

    replay = learner.replay("t", **settings)
    replay.insert(numbered(0, 1), [1e9])
    learners = [in_thread(learn) for _ in range(2)]
    for writer in [in_thread(write) for _ in range(2)]:
        writer.result(PATIENCE)
    with pytest.raises(tb.Timeout, match="ahead"):
        for _ in itertools.count():
            replay.sample(32, timeout=0.01)
    learner.finish()
    assert all(future.result(PATIENCE) for future in learners)
    asked_at_once = (2 * 5 + 1) * 32
    assert 0 < sum(figures(replay, "samples")) - (2001 - 50) * 2 - slack <= asked_at_once
    assert min(figures(replay, "size")) > 500


def test_one_process_can_alternate_with_no_slack(client):
    replay = client.replay("t", capacity=100_000, samples_per_insert=1, slack=0)
    for n in range(0, 200, 10):
        replay.insert(numbered(n, n + 10), timeout=PATIENCE)
        replay.sample(10, timeout=PATIENCE)
    assert len(replay) == 200


def test_whenever_learners_are_held_every_shard_admits_writers_and_charges_level_the_balances():
    rng = np.random.default_rng(0)
    reply = {"size": 5, "inserted": 5, "highest": 1, "item_bytes": 8, "limits": [10, 2.0, 0.0]}
    for _ in range(200):
        balances = rng.uniform(-1000, 1000, rng.integers(1, 9))
        replies = {n: {**reply, "balance": b, "mass": float(n == 0)} for n, b in enumerate(balances)}
        survey = ShardStats(replies)
        if not survey.may_sample():
            assert (balances - list(survey.excesses().values()) < 1e-9).all()
        parts = [survey.split(256, rng) for _ in range(5)]
        assert all(part[0].items == sum(each.charge for each in part.values()) == 256 for part in parts)
        charged = np.sum([[each.charge for each in part.values()] for part in parts], axis=0)
        assert np.ptp(balances - charged) <= max(np.ptp(balances), 100)
