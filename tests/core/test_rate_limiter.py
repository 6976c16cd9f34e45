"""The rate limiter keeps its ratio, and always lets one side move."""

import random

import pytest

from tensorbroker.core.replay.rate_limiter import RateLimiter


@pytest.mark.parametrize("seed", range(20))
def test_any_schedule_stays_within_slack_and_one_request_of_the_ratio(seed):
    rng = random.Random(seed)
    min_size, ratio, slack = rng.choice([1, 100]), rng.choice([0.01, 1 / 3, 1, 32]), rng.choice([0, 0.5, 1000])
    insert, sample = rng.choice([1, 7, 500]), rng.choice([1, 32, 4096])
    limiter, inserted, sampled = RateLimiter(min_size, ratio, slack), 0, 0
    for _ in range(2000):
        moves = [(insert, 0)] * limiter.may_insert(inserted, sampled)
        moves += [(0, sample)] * limiter.may_sample(inserted, sampled)
        assert moves, "both sides are blocked"
        more_inserted, more_sampled = rng.choice(moves)
        inserted, sampled = inserted + more_inserted, sampled + more_sampled
        if inserted < min_size:
            assert sampled == 0
        else:
            assert -slack - sample - 1e-6 <= (inserted - min_size) * ratio - sampled <= slack + insert * ratio + 1e-6


def test_slack_is_how_far_either_side_may_lead():
    limiter = RateLimiter(min_size=10, samples_per_insert=2, slack=6)
    assert [limiter.may_insert(inserted, 0) for inserted in (13, 14)] == [True, False]
    assert [limiter.may_sample(10, sampled) for sampled in (6, 7)] == [True, False]


def test_without_a_ratio_only_min_size_holds_anyone():
    limiter = RateLimiter(min_size=10, samples_per_insert=None, slack=None)
    assert limiter.may_insert(10**12, 0)
    assert [limiter.may_sample(inserted, 10**12) for inserted in (9, 10)] == [False, True]
