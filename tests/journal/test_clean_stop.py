"""After a clean stop the length of every log is known, so one that is shorter is damaged and not merely torn."""

import os

import pytest

import tensorbroker as tb
from tensorbroker.journal import clean_stop
from tests.journal.harness import Harness, files_of, flip, held, records_of, recover


@pytest.fixture
def stopped(path):
    with Harness(path) as harness:
        for n in range(5):
            harness.set({str(n): n})
            harness.insert(n, n + 1, [1], capacity=9, alpha=1.0)
        harness.call("namespace.finish")
        return harness.held


@pytest.mark.parametrize("log", [("store",), ("replay",), ("replay", ".pri"), ("broker",)], ids=str)
@pytest.mark.parametrize("where", ["within a record", "between records", "at the start", "whole"])
def test_a_log_that_was_cut_short_stops_the_start(path, stopped, log, where):
    (file,) = files_of(path, *log)
    last = records_of(file, "change", "rows", "state")[-1].offset
    sizes = {"within a record": last + 5, "between records": last, "at the start": 0}
    file.unlink() if where == "whole" else os.truncate(file, sizes[where])
    with pytest.raises(tb.Error, match=r"is damaged at offset.*--salvage"):
        recover(path)
    with Harness(path, salvage=True):
        pass
    assert not any(found.damage for found in recover(path)[1].volumes)


def test_the_lengths_are_forgotten_as_the_broker_starts(path, stopped):
    with Harness(path):
        assert not (path / clean_stop.NAME).exists()


def test_a_damaged_list_of_lengths_costs_no_data(path, stopped):
    flip(path / clean_stop.NAME, 50)
    assert held(recover(path)[0]) == stopped
