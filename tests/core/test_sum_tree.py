"""The sum tree draws in proportion to mass, and never where there is none."""

import numpy as np
import pytest

from tensorbroker.core.replay.selectors.sum_tree import sum_tree

SIZES = [1, 2, 16, 17, 257, 4096, 4097, 65_537]  # around each size that adds a level


@pytest.mark.parametrize("size", SIZES)
def test_frequencies_match_the_masses(size):
    rng, tree, draws = np.random.default_rng(size), sum_tree(size), 100_000
    slots = np.unique([0, size - 1, *rng.integers(size, size=30), *np.arange(size)[-20:]])
    masses = rng.uniform(0.2, 5, len(slots))
    tree.set(slots, masses)
    counts = np.bincount(tree.draw(draws, rng), minlength=size)[slots]
    expected = draws * masses / masses.sum()
    assert counts.sum() == draws
    assert (abs(counts - expected) <= 5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("size", SIZES)
def test_the_total_follows_any_mix_of_updates_and_returns_to_exactly_zero(size):
    rng, tree, model = np.random.default_rng(size), sum_tree(size), np.zeros(size)
    for _ in range(50):
        slots, masses = rng.integers(size, size=20), 10 ** rng.uniform(-8, 8, 20)
        tree.set(slots, masses)
        for slot, mass in zip(slots, masses, strict=True):
            model[slot] = mass
        start, stop = sorted(rng.choice(size + 1, 2, replace=False))
        model[start:stop] = mass = rng.choice([0, 1e-8, 1e8])
        tree.set_range(start, stop, mass)
        assert tree.total() == pytest.approx(model.sum(), rel=1e-12, abs=0)
    tree.set_range(0, size, 0.0)
    assert tree.total() == 0


def test_a_tiny_mass_is_drawn_once_a_huge_one_has_gone():
    tree = sum_tree(100_000)
    tree.set(np.array([5, 6]), np.array([1e-8, 1e8]))
    tree.set(np.array([6]), np.array([0.0]))
    assert (tree.total(), set(tree.draw(100, np.random.default_rng(0)))) == (1e-8, {5})


@pytest.mark.parametrize("chance", [0, np.nextafter(1, 0)])
@pytest.mark.parametrize("size", [100, 100_000])
def test_the_most_extreme_random_numbers_land_on_a_mass(size, chance):
    class Extreme:
        def random(self, shape):
            return np.full(shape, chance, float)

        def shuffle(self, slots):
            pass

    tree = sum_tree(size)
    tree.set(np.array([37, 38, 70]), np.array([0.1, 0.2, 0.3]))
    assert set(tree.draw(3, Extreme())) == {70 if chance else 37}


def test_a_draws_place_in_its_batch_says_nothing_of_it():
    tree = sum_tree(100_000)
    tree.set_range(0, 100_000, 1.0)
    slots = tree.draw(4000, np.random.default_rng(0))
    assert abs(np.corrcoef(slots, np.arange(4000))[0, 1]) < 0.08


@pytest.mark.parametrize("change", ["set", "set_range"])
def test_no_draw_that_was_made_ahead_outlives_a_change(change):
    rng, tree = np.random.default_rng(0), sum_tree(50)
    for slot in range(50):
        masses = np.eye(50)[slot]
        tree.set(np.arange(50), masses) if change == "set" else tree.set_range(0, 50, masses)
        for _ in range(rng.integers(1, 6)):
            assert tree.draw(count := int(rng.integers(1, 9)), rng).tolist() == [slot] * count


def test_small_draws_between_two_changes_are_independent():
    rng, tree = np.random.default_rng(0), sum_tree(4)
    tree.set_range(0, 4, np.array([1.0, 2, 3, 4]))
    draws = np.concatenate([tree.draw(2, rng) for _ in range(20_000)])
    pairs, expected = np.bincount(4 * draws[:-2] + draws[2:]), np.outer(*[np.arange(1, 5) / 10] * 2).ravel() * 40_000
    assert (abs(pairs - expected) <= 5 * np.sqrt(expected)).all()
