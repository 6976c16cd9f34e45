"""Rates, from a clock that the test turns."""

import pytest

from tensorbroker.protocol.meter import Meter


def feed(meter, rate, start, stop):
    for tick in range(10 * start + 1, 10 * stop + 1):
        meter.add(rate // 10, tick / 10)


@pytest.mark.parametrize("seconds", [5, 7, 60])
def test_a_steady_rate_is_measured_at_any_moment(seconds):
    meter = Meter(0)
    feed(meter, 100, 0, seconds)
    assert (meter.total, meter.rate(seconds)) == (100 * seconds, pytest.approx(100, rel=0.03))


@pytest.mark.parametrize("seconds", [0, 0.01, 1, 5])
def test_a_first_batch_is_not_taken_for_a_flood(seconds):
    meter = Meter(0)
    meter.add(1000, 0)
    assert meter.rate(seconds) == 200


def test_the_rate_follows_a_change():
    meter = Meter(0)
    feed(meter, 1000, 0, 30)
    feed(meter, 100, 30, 41)
    assert meter.rate(41) == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize("looks", [[100], range(11, 25)], ids=["unwatched", "watched"])
def test_the_rate_falls_to_zero_when_nothing_moves(looks):
    meter = Meter(0)
    feed(meter, 100, 0, 10)
    assert [meter.rate(now) for now in looks][-1] == 0
