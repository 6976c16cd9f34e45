"""Samples of a sharded table are those of one table that holds all its items."""

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client.shards.shard_stats import ShardStats
from tests.client.shards.helpers import collector, figures, homes
from tests.helpers import PATIENCE, numbered


@pytest.fixture
def skewed(client):
    """A table whose shards differ a thousandfold in mass, and each item's exact chance."""
    replay = client.replay("t", capacity=30, alpha=0.5)
    replay.insert(numbered(0, 30))
    ids, n = collector(replay)
    masses = np.array([1, 30, 1000])[homes(ids)] * (1 + n / 30)
    replay.update_priorities(ids, masses**2)
    return replay, masses / masses.sum()


def test_frequencies_follow_the_global_priorities(skewed):
    replay, chances = skewed
    with replay.batches(50_000) as batches:
        counts = sum(np.bincount(next(batches).data["n"], minlength=30) for _ in range(10))
    expected = 500_000 * chances
    assert (abs(counts - expected) <= 6 * np.sqrt(expected)).all()


def test_small_batches_reach_a_light_shard_as_often_as_they_should(client):
    replay = client.replay("t", capacity=3, alpha=1)
    replay.insert(numbered(0, 3), [1, 1, 8])
    with replay.batches(1, prefetch=16) as batches:
        counts = np.bincount([next(batches).data["n"][0] for _ in range(400)], minlength=3)
    assert (abs(counts - [40, 40, 320]) < 36).all()


def test_weights_and_probabilities_are_the_global_ones(skewed):
    replay, chances = skewed
    sample = replay.sample(50_000, beta=0.7)
    exact = chances[sample.data["n"]]
    assert set(homes(sample.ids)) == {0, 1, 2}
    assert (sample.ids.dtype, sample.weights.dtype, sample.probabilities.dtype) == (np.int64, np.float32, np.float32)
    np.testing.assert_allclose(sample.probabilities, exact, rtol=1e-6)
    np.testing.assert_allclose(sample.weights, (exact.min() / exact) ** 0.7, rtol=1e-6)


def test_priorities_beyond_float32_keep_their_weights(client):
    replay = client.replay("t", capacity=3, alpha=1)
    replay.insert(numbered(0, 3), [1e200, 2e200, 4e200])
    sample = replay.sample(500, beta=1)
    np.testing.assert_allclose(sample.weights, np.array([1, 0.5, 0.25])[sample.data["n"]])


def test_any_slice_of_a_batch_is_a_sample_of_the_whole(client):
    replay = client.replay("t", capacity=30)
    replay.insert(numbered(0, 30))
    for part in np.split(homes(replay.sample(9000).ids), 3):
        assert (abs(np.bincount(part, minlength=3) - 1000) < 160).all()


def test_a_uniform_table_is_uniform_over_shards_of_unequal_size(client):
    replay = client.replay("t", capacity=100_000)
    replay.insert(numbered(0, 90))
    replay.insert(numbered(90, 100))
    sample = replay.sample(10_000)
    assert sorted(figures(replay, "size")) == [0, 10, 90]
    assert abs((sample.data["n"] >= 90).sum() - 1000) < 180
    assert (sample.weights == 1).all()
    np.testing.assert_allclose(sample.probabilities, 0.01)


def test_zero_is_never_drawn_while_any_shard_has_a_priority_and_all_zeros_are_uniform(client):
    replay = client.replay("t", capacity=6, alpha=1)
    replay.insert(numbered(0, 6), np.zeros(6))
    ids, _ = collector(replay)
    np.testing.assert_allclose(replay.sample(9).probabilities, 1 / 6)
    replay.update_priorities(ids[4:5], [1e-9])
    assert set(replay.sample(1000).data["n"]) == {4}


def test_updates_find_their_shard_and_those_for_no_item_are_counted(client):
    replay = client.replay("t", capacity=6, alpha=1)
    replay.insert(numbered(0, 6))
    old, _ = collector(replay)
    replay.insert(numbered(6, 12))
    ids, _ = collector(replay)
    replay.update_priorities([*old, *ids, -1, 2**63 - 1], np.ones(14))
    replay.update_priorities([], [])
    replay.flush()
    assert figures(replay, "updates") == [2, 2, 2]
    assert figures(replay, "skipped_updates") == [3, 2, 3]


def test_an_insert_without_priorities_gets_the_highest_of_any_shard(client):
    replay = client.replay("t", capacity=48, alpha=1)
    replay.insert(numbered(0, 1), [500])
    replay.insert(numbered(1, 3), [2, 2])
    replay.sample(1)
    replay.insert(numbered(3, 9))
    sample = replay.sample(1000)
    new = sample.data["n"] >= 3
    assert set(homes(sample.ids[new])) == {0, 1, 2}
    np.testing.assert_allclose(sample.probabilities[new], 500 / 3504)


def test_a_batch_over_the_limit_is_refused_and_counts_for_nothing(client):
    replay = client.replay("t", capacity=30, samples_per_insert=1)
    replay.insert(numbered(0, 30))
    with pytest.raises(tb.LimitExceeded, match="sample_bytes"):
        replay.sample(50_000_000)
    assert figures(replay, "samples") == [0, 0, 0]


def test_large_batches_are_whole_and_stay_valid(join, shm):
    client = join(shm=shm)
    replay = client.replay("t", capacity=30)
    replay.insert(numbered(0, 30, 30_000))
    with replay.batches(30, beta=lambda: 0.5, prefetch=2) as batches:
        kept = [next(batches).data for _ in range(4)]
    client.close()
    assert all((data["obs"] == data["n"][:, None]).all() for data in kept)


@pytest.mark.parametrize("compress", [True, False])
def test_frames_come_back_exact_and_are_still_stored_about_once(client, compress):
    film = np.random.default_rng(0).integers(256, size=(400, 32, 32), dtype=np.uint8)
    replay = client.replay("t", capacity=6000, frames={"obs": 2, "next_obs": 2}, compress=compress)
    for n in range(384):
        replay.insert({"n": np.array([n]), "obs": film[None, n : n + 4], "next_obs": film[None, n + 1 : n + 5]})
    data = replay.sample(300).data
    stacks = data["n"][:, None] + np.arange(4)
    assert (data["obs"] == film[stacks]).all()
    assert (data["next_obs"] == film[stacks + 1]).all()
    assert figures(replay, "size") == [128] * 3
    assert sum(figures(replay, "stored_bytes")) < 1.3 * film[:384].nbytes


def test_tensors_come_back_as_tensors_and_device_makes_them(client, join):
    torch = pytest.importorskip("torch")
    replay = client.replay("t", capacity=9, alpha=1)
    replay.insert({"x": torch.arange(9, dtype=torch.bfloat16), "n": np.arange(9)}, torch.ones(9, requires_grad=True))
    sample = replay.sample(50)
    assert sample.data["x"].dtype == torch.bfloat16
    assert sample.data["x"].tolist() == sample.data["n"].tolist()
    replay.update_priorities(sample.ids, sample.weights)
    moved = next(replay.batches(5, device="meta"))
    assert (moved.data["n"].device.type, moved.weights.device.type, moved.ids.device.type) == ("meta", "meta", "cpu")
    replay.flush()
    assert sum(figures(replay, "updates")) == 50


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_a_shard_that_was_emptied_since_it_was_weighed_gives_no_items(client, addresses, namespace, monkeypatch, alpha):
    replay, emptied = client.replay("t", capacity=30, alpha=alpha), []
    replay.insert(numbered(0, 30))
    replay.flush()
    split = ShardStats.split

    def empty_the_second_shard_first(stats, count, rng):
        if not emptied:
            emptied.append(stats.replies[1]["size"])
            with tb.connect(addresses[1], namespace=namespace) as other:
                other.reset()
        return split(stats, count, rng)

    monkeypatch.setattr(ShardStats, "split", empty_the_second_shard_first)
    sample = replay.sample(600, timeout=PATIENCE)
    assert emptied == [10]
    assert (len(sample.ids), set(homes(sample.ids))) == (600, {0, 2})
    assert sample.probabilities.tolist() == pytest.approx([1 / 20] * 600)
    assert (sample.data["obs"] == sample.data["n"][:, None]).all()
