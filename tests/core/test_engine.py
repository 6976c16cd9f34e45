"""Parked requests: their order, their deadlines, and what they cost."""

import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.core.replay.table import Table
from tests.core.harness import Harness, outcome


def outcomes(requests):
    return [outcome(request) for request in requests]


@pytest.fixture
def limited():
    """A table that takes no insert until it has served a sample, and then one for each."""
    harness = Harness(capacity=10, samples_per_insert=1, slack=0)
    harness.insert(2)
    return harness


def test_a_request_expires_at_its_own_deadline():
    harness = Harness(capacity=10)
    requests = [harness.request_sample(timeout=timeout) for timeout in (5, 0, None, 2)]
    assert outcomes(requests) == ["waiting", "Timeout", "waiting", "waiting"]
    assert harness.engine.deadlines.next == harness.now + 2
    harness.wait(2)
    assert outcomes(requests) == ["waiting", "Timeout", "waiting", "Timeout"]
    harness.insert(1)
    harness.wait(10)
    assert outcomes(requests) == ["done", "Timeout", "done", "Timeout"]


def test_learners_are_served_in_the_order_that_they_asked():
    harness = Harness(capacity=10, samples_per_insert=1, slack=0)
    requests = [harness.request_sample(session=harness.join()) for _ in range(3)]
    for served in 1, 2, 3:
        harness.insert(1)
        assert outcomes(requests) == ["done"] * served + ["waiting"] * (3 - served)


def test_blocked_writers_take_turns(limited):
    eager = [limited.insert(1) for _ in range(3)]
    other = limited.insert(1, session=limited.join())
    limited.sample(2)
    assert outcomes([*eager, other]) == ["done", "waiting", "waiting", "done"]


def test_a_write_that_expires_or_is_cancelled_is_skipped_and_those_behind_it_go_on(limited):
    requests = [limited.insert(1), limited.insert(1, timeout=1), limited.insert(1), limited.insert(1)]
    limited.wait(1)
    limited.engine.fail(requests[0], tb.Error("cancelled"), limited.now)
    limited.sample(2)
    assert outcomes(requests) == ["Error", "Timeout", "done", "done"]
    assert set(limited.sample(1000)[3]) == {0, 1, 4, 5}
    assert limited.engine.waiting_bytes == 0


def test_the_writes_of_a_lost_connection_are_dropped_unapplied(limited):
    lost = limited.join()
    for _ in range(3):
        limited.insert(1, session=lost, timeout=1)
    assert limited.engine.waiting_bytes == 24
    limited.engine.interrupt(lost, limited.now)
    limited.wait(2)
    limited.sample(1)
    assert set(limited.sample(1000)[3]) == {0, 1}
    assert (limited.engine.waiting_bytes, lost.replies) == (0, {})


def test_finish_answers_everyone_who_waits(limited):
    requests = [limited.insert(1), limited.insert(1), limited.submit("replay.len", name="absent", settings=None)]
    limited.submit("namespace.finish")
    assert outcomes(requests) == ["Finished"] * 3


def test_reset_gives_back_all_memory_and_leaves_no_trace():
    harness = Harness(capacity=1000, alpha=0.5)
    harness.insert(5)
    assert 8000 < harness.context.budget.used <= 1000 * (8 + 64)
    harness.submit("namespace.reset")
    assert (harness.context.budget.used, harness.engine.namespaces) == (0, {})


def test_a_deleted_resource_frees_its_place_under_the_limit():
    harness = Harness(Limits(resources=1), capacity=1)
    steps = [("replay.open", "a"), ("replay.open", "b"), ("replay.delete", "a"), ("replay.open", "b")]
    assert outcomes([harness.submit(op, name=name) for op, name in steps]) == ["done", "LimitExceeded", "done", "done"]


def test_the_work_of_a_request_does_not_grow_with_the_number_who_wait(limited, monkeypatch):
    waiting = [limited.insert(1, session=limited.join()) for _ in range(1000)]
    attempts, handle = [], Table.handle
    monkeypatch.setattr(Table, "handle", lambda *args: attempts.append(args) or handle(*args))
    limited.sample(1)
    assert outcomes(waiting).count("done") == 1
    assert len(attempts) < 10


def test_thousands_of_waiters_are_released_by_one_insert():
    harness = Harness(capacity=1)
    waiting = [harness.request_sample(session=harness.join(), timeout=60) for _ in range(2000)]
    harness.insert(1)
    assert set(outcomes(waiting)) == {"done"}


def test_a_fault_in_a_resource_fails_only_that_request(monkeypatch, caplog):
    harness = Harness(capacity=1)
    waiting = harness.request_sample(session=harness.join())
    with monkeypatch.context() as patch:
        patch.setattr(Table, "handle", lambda *_: 1 / 0)
        assert outcome(harness.insert(1)) == "Error"
    assert "ZeroDivisionError" in caplog.text
    assert outcomes([harness.insert(1), waiting]) == ["done", "done"]
