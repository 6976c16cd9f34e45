"""A table against a plain model of one."""

import numpy as np
import pytest

from tests.core.harness import Harness


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", lambda seed=0: np.random.Generator(np.random.PCG64(seed)))


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
@pytest.mark.parametrize(("capacity", "count"), [(1, 3), (7, 4), (7, 7), (7, 30), (4097, 4000), (4097, 9000)])
def test_frequencies_match_priority_to_the_alpha_at_any_capacity_full_or_not(alpha, capacity, count):
    harness, draws = Harness(capacity=capacity, alpha=alpha), 100_000
    priorities = np.random.default_rng(1).uniform(0.1, 1, count) * np.arange(1, count + 1)
    for part in np.array_split(priorities, 3):
        harness.insert(len(part), part if alpha else None)
    held = np.arange(count)[-capacity:]
    chances = priorities[held] ** alpha / (priorities[held] ** alpha).sum()
    _, _, probabilities, items = harness.sample(draws)
    assert items.min() >= held[0]
    np.testing.assert_allclose(probabilities, chances[items - held[0]], rtol=1e-6)
    for group in np.array_split(np.arange(len(held)), min(len(held), 20)):
        expected = draws * chances[group].sum()
        assert abs(np.isin(items, held[group]).sum() - expected) <= 5 * np.sqrt(expected)


@pytest.mark.parametrize(("capacity", "updates"), [(50, 100), (5000, 10_000)])
def test_after_millions_of_updates_only_live_items_with_a_priority_are_drawn(capacity, updates):
    harness, rng, model = Harness(capacity=capacity, alpha=1.0), np.random.default_rng(2), np.zeros(0)

    def wild(count):
        return 10 ** rng.uniform(-8, 8, count) * (rng.random(count) < 0.7)

    for _ in range(200):
        priorities = np.append(wild(rng.integers(capacity // 10)), 1e-8)
        harness.insert(len(priorities), priorities)
        model = np.append(model, priorities)
        ids, weights, probabilities, items = harness.sample(256, beta=1.0)
        assert items.min() >= len(model) - capacity and model[items].all()
        assert weights.min() > 0 and weights.max() == 1
        np.testing.assert_allclose(probabilities, model[items] / model[-capacity:].sum(), rtol=1e-6)
        assert len(set(ids - items)) == 1
        targets = rng.integers(max(len(model) - capacity - 10, 0), len(model), updates)  # some are evicted
        model[targets] = priorities = wild(updates)
        harness.update(targets + (ids - items)[0], priorities)


@pytest.mark.parametrize("alpha", [0.01, 1, 50])
@pytest.mark.parametrize("priorities", [[0, 5e-324], [0, 1.7e308, 1.7e308], [0, 1e-300, 1e300]], ids=str)
def test_extreme_priorities_give_finite_weights_and_never_draw_a_zero(alpha, priorities):
    harness = Harness(capacity=10, alpha=alpha)
    harness.insert(len(priorities), priorities)
    _, weights, probabilities, items = harness.sample(100, beta=1.0)
    assert items.all()
    assert ((weights >= 0) & (weights <= 1) & (probabilities > 0) & (probabilities <= 1)).all()


def test_the_default_priority_forgets_an_outlier_after_two_turnovers():
    harness = Harness(capacity=10, alpha=1.0)

    def default_priority():
        harness.insert(1, [2])
        harness.insert(1)
        _, _, probabilities, items = harness.sample(20_000)
        chances = dict(zip(items, probabilities, strict=True))
        return 2 * chances[harness.inserted - 1] / chances[harness.inserted - 2]

    harness.insert(1, [50])
    assert default_priority() == pytest.approx(50)
    for _ in range(22):
        harness.insert(1, [2])
    assert default_priority() == pytest.approx(2)


def test_an_update_raises_the_default_priority_unless_its_item_is_gone():
    harness = Harness(capacity=2, alpha=1.0)
    harness.insert(3, [1, 1, 1])
    first = harness.sample(100)[0].min()
    harness.update([first - 1, first], [1000, 3])
    harness.insert(1)
    _, _, probabilities, items = harness.sample(100)
    assert dict(zip(items, probabilities, strict=True)) == {2: 0.25, 3: 0.75}


def test_a_table_made_again_reuses_no_id_however_fast_the_last_one_filled():
    harness = Harness(capacity=10)
    harness.insert(1_000_000)
    old = harness.sample(100)[0]
    harness.wait(0.01)
    harness.submit("replay.delete")
    harness.insert(10)
    assert harness.sample(100)[0].min() > old.max()
