"""The ages, priorities and limiter that a table's stats show."""

import numpy as np
import pytest

from tensorbroker.core.replay.timeline import Timeline
from tests.core.harness import Harness


def stats(harness):
    return harness.engine.namespaces["n"].resources["replay", "t"].stats(harness.now)


def test_an_empty_table_has_no_ages_and_no_priorities():
    harness = Harness(capacity=4, alpha=1)
    harness.submit("replay.open")
    expected = {"oldest_age": None, "mean_age": None, "priorities": None, "balance": None, "replay_ratio": 0}
    assert stats(harness).items() >= expected.items()


def test_ages_follow_bursts_pauses_and_evictions():
    harness, rng, times = Harness(capacity=500), np.random.default_rng(0), []
    for _ in range(600):
        harness.insert(count := int(rng.integers(1, 20)))
        times += [harness.now] * count
        harness.wait(rng.choice([0.001, 0.5, 30], p=[0.5, 0.49, 0.01]))
        ages, figures = harness.now - np.array(times[-500:]), stats(harness)
        assert figures["oldest_age"] == pytest.approx(ages.max(), abs=2, rel=0.02)
        assert figures["mean_age"] == pytest.approx(ages.mean(), abs=0.2, rel=0.02)


def test_the_timeline_of_a_table_that_never_evicts_stays_short():
    timeline = Timeline(0)
    for number, now in enumerate(np.geomspace(0.001, 7 * 86400, 20_000).tolist()):
        timeline.add(number, number + 1, 0, now)
    assert len(timeline._runs) < 1200


def test_items_from_a_journal_are_as_old_as_the_restart():
    timeline = Timeline(100)
    assert timeline.ages(5, 8, 110) == (10, 10)
    timeline.add(8, 9, 5, 108)
    assert timeline.ages(5, 9, 110) == (10, 8)


def test_priorities_are_raw_and_only_those_of_held_items():
    harness = Harness(capacity=50_000, alpha=0.5)
    harness.insert(1000, np.full(1000, 1e9))
    harness.insert(50_000, np.linspace(0, 100, 50_000))
    assert stats(harness)["priorities"] == pytest.approx({"min": 0, "median": 50, "max": 100}, abs=0.2)


def test_the_limiter_shows_its_settings_and_its_balance():
    harness = Harness(capacity=100, min_size=10, samples_per_insert=4, slack=50)
    harness.insert(20)
    harness.sample(30)
    expected = {"min_size": 10, "samples_per_insert": 4, "slack": 50, "balance": 10, "replay_ratio": 1.5}
    assert stats(harness).items() >= {**expected, "priorities": None}.items()
