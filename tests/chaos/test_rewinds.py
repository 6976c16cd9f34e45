"""The checker's rules for a reset and a restore. Era 0 is before either, and era 1 after it."""

import pytest

from tests.chaos import items
from tests.chaos.checker import FAILED, LOST, OUTLIVED, STALE, TWICE, UNDELIVERED, Checker

OLD, UNDONE, RACING, NEW = (items.tag(1, number) for number in range(1, 5))
COUNTER = items.counter(1, 0)


def writes(tag, sums, version):
    return [
        (0, 1, "plain", "inserted", [tag]),
        (0, 1, "queue", "put", tag),
        (0, 1, "small", "published", version, tag),
        (0, 2, "small", "loaded", version, tag),
        *((0, 1, "store", "added", total) for total in sums),
    ]


def take(checker, events):
    for event in events:
        checker.take(*event)
    return checker


def after_a_reset(*events):
    checker = take(Checker(), writes(OLD, (1, 2, 3), 1))
    checker.reset()
    return take(checker, events)


def after_a_restore(*events):
    """`OLD` is in the copy. `UNDONE` came later, and so did the delivery of `OLD`."""
    checker = take(Checker(), writes(OLD, (1, 2, 3), 1))
    checker.copied()
    take(checker, writes(UNDONE, range(4, 9), 2))
    take(checker, [(0, 2, "sample", "sampled", "plain", [101], [UNDONE]), (0, 2, "queue", "got", OLD, 1.0)])
    take(checker, [(0, 2, "queue", "done", OLD, 2.0)])
    checker.restored()
    return take(checker, events)


def reads(era, tag):
    return [
        (era, 2, "sample", "sampled", "plain", [100], [tag]),
        (era, 2, "batches", "saw", "plain", [tag]),
        (era, 2, "queue", "got", tag, 0),
        (era, 2, "small", "loaded", 1, tag),
    ]


@pytest.mark.parametrize("read", reads(1, OLD))
def test_a_write_that_was_acknowledged_before_a_reset_must_not_be_read_after_it(read):
    assert set(after_a_reset(read).violations) == {OUTLIVED}


def test_an_audit_finds_what_outlived_a_reset():
    checker = after_a_reset()
    checker.found("plain", 100, OLD)
    checker.audit_counter(COUNTER, 3, 0)
    assert {kind: len(details) for kind, details in checker.violations.items()} == {OUTLIVED: 2}


def test_a_read_that_began_before_a_reset_may_show_the_old_run():
    assert not after_a_reset(*reads(0, OLD)).violations


@pytest.mark.parametrize("landed", [False, True])
def test_a_write_that_races_a_reset_may_land_in_either_run(landed):
    checker = after_a_reset(*writes(RACING, (1, 2) if landed else (4, 5), 1), *(reads(1, RACING) if landed else ()))
    checker.audit_table("plain", int(landed))
    checker.audit_counter(COUNTER, 2 * landed, 0)
    checker.audit_drained_queue()
    assert not checker.violations


def test_a_write_that_races_a_reset_must_not_land_in_both_runs():
    both = [(era, 2, "sample", "sampled", "plain", [100 + era], [RACING]) for era in range(2)]
    assert set(after_a_reset(*both).violations) == {TWICE}


def test_a_write_that_began_after_a_reset_must_be_there():
    checker = after_a_reset((1, 1, "plain", "inserted", [NEW]))
    checker.audit_table("plain", 0)
    assert set(checker.violations) == {LOST}


def test_finished_is_excused_only_until_the_client_has_heard_of_a_reset():
    assert not after_a_reset((1, 1, "store", "refused", 0, "removed"), (1, 1, "store", "added", 2)).violations
    assert set(after_a_reset((1, 1, "store", "refused", 1, "removed")).violations) == {FAILED}
    assert set(after_a_restore((0, 1, "store", "refused", 0, "removed")).violations) == {FAILED}


def test_an_old_schema_is_a_violation():
    assert set(after_a_reset((1, 3, "absentee's", "outlived", "the old schema")).violations) == {OUTLIVED}


def audit_of_the_copy(row=True, item=True, counter=3, version=1):
    checker = after_a_restore(*[(1, 0, "queue", "got", OLD, 3.0)] * item)
    if row:
        checker.found("plain", 100, OLD)
    checker.audit_table("plain", 1)
    checker.audit_counter(COUNTER, counter, checker.known.sums[COUNTER])
    checker.audit_weights("small", version)
    checker.audit_drained_queue()
    return set(checker.violations)


def test_a_restore_may_undo_all_that_came_after_the_copy():
    assert audit_of_the_copy() == audit_of_the_copy(counter=4) == set()


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        ({"row": False}, LOST),
        ({"item": False}, UNDELIVERED),
        ({"counter": 2}, LOST),
        ({"counter": 6}, TWICE),
        ({"version": 0}, LOST),
    ],
)
def test_a_restore_must_keep_once_all_that_came_before_the_copy(found, verdict):
    assert audit_of_the_copy(**found) == {verdict}


def test_after_a_restore_ids_and_version_numbers_are_used_again():
    checker = after_a_restore(
        (0, 2, "sample", "sampled", "plain", [101], [UNDONE]),
        (1, 2, "sample", "sampled", "plain", [101], [NEW]),
        (1, 2, "small", "loaded", 1, OLD),
        (1, 1, "small", "published", 2, NEW),
        (1, 2, "small", "loaded", 2, NEW),
    )
    checker.audit_subscriber(2, "small", NEW)
    assert not checker.violations
    assert checker.counts["version numbers used again"] == 1


def test_a_write_that_is_sent_again_after_a_restore_must_be_applied_once():
    assert set(after_a_restore((1, 2, "sample", "sampled", "plain", [101, 102], [RACING] * 2)).violations) == {TWICE}


def test_a_subscriber_must_not_keep_undone_weights_under_a_number_that_was_used_again():
    checker = after_a_restore((1, 1, "small", "published", 2, NEW))
    checker.audit_subscriber(2, "small", NEW)
    assert set(checker.violations) == {STALE}


def test_a_subscriber_must_not_be_given_undone_weights():
    checker = after_a_restore((1, 1, "small", "published", 2, NEW), (1, 3, "small", "loaded", 2, UNDONE))
    assert set(checker.violations) == {LOST}
