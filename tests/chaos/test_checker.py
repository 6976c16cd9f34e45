"""Each of the checker's rules, on a history that keeps it and on one that breaks it."""

import pytest

from tests.chaos import items
from tests.chaos.checker import BACKWARDS, FAILED, LOST, TORN, TWICE, UNDELIVERED, Checker
from tests.chaos.history import Diary, History

SOUND = [
    (1, "plain", "inserted", [7]),
    (2, "sample", "sampled", "plain", [100], [7]),
    (1, "store", "added", 1),
    (1, "small", "published", 1, 7),
    (1, "small", "published", 2, 8),
    (2, "small", "loaded", 2, 8),
    (1, "queue", "put", 7),
    (2, "lease", "leased", 500, 7),
    (2, "queue", "got", 7, 1.0),
    (3, "lease", "leased", 500, 7),
    (3, "queue", "got", 7, 2.0),
    (2, "queue", "done", 7, 3.0),
]


def verdicts(*events, rows=1, counter=1, version=2):
    checker = Checker()
    checker.audit_table("plain", 1)
    for event in *SOUND, *events:
        checker.take(0, *event)
    checker.audit_table("plain", rows)
    checker.audit_counter(items.counter(1, 0), counter, 1)
    checker.audit_weights("small", version)
    checker.audit_drained_queue()
    return set(checker.violations)


def test_redelivery_and_a_write_under_way_are_no_violations():
    assert verdicts() == verdicts(rows=2, counter=2, version=3) == set()


@pytest.mark.parametrize(
    ("event", "verdict"),
    [
        ((1, "plain", "inserted", [8]), LOST),
        ((2, "sample", "sampled", "plain", [100], [8]), LOST),
        ((2, "sample", "sampled", "plain", [101], [7]), TWICE),
        ((1, "store", "added", 1), LOST),
        ((1, "store", "added", 3), TWICE),
        ((1, "small", "published", 2, 9), LOST),
        ((2, "small", "loaded", 1, 7), BACKWARDS),
        ((2, "small", "torn", 8), TORN),
        ((1, "queue", "put", 8), UNDELIVERED),
        ((2, "lease", "leased", 501, 7), TWICE),
        ((2, "lease", "leased", 501, 6), BACKWARDS),
        ((3, "queue", "got", 7, 4.0), LOST),
        ((1, "queue", "failed", "a traceback"), FAILED),
    ],
)
def test_one_wrong_event_is_caught(event, verdict):
    assert verdicts(event) == {verdict}


def test_a_publish_that_skips_a_version_was_applied_twice():
    assert verdicts((1, "small", "published", 4, 9), version=4) == {TWICE}


@pytest.mark.parametrize(
    ("found", "verdict"), [({"rows": 0}, LOST), ({"counter": 0}, LOST), ({"counter": 3}, TWICE), ({"version": 1}, LOST)]
)
def test_an_audit_that_disagrees_with_the_history_is_caught(found, verdict):
    assert verdicts(**found) == {verdict}


def test_one_wrong_number_tears_an_item():
    for table in items.TABLES:
        batch = items.rows(table, [5, 6, 7])
        batch["obs"][1].flat[-1] += 1
        assert items.torn_rows(table, batch) == [6]
    parcel, model = items.parcel(7), items.model("small", 7)
    assert items.is_whole_parcel(parcel) and items.is_whole_model("small", model)
    parcel["data"][-1] += 1
    model["layers"][1] = items.model("small", 8)["layers"][1]
    assert not items.is_whole_parcel(parcel) and not items.is_whole_model("small", model)


def test_one_wrong_bit_in_either_kind_of_frame_tears_its_row():
    for frame in range(2):
        batch = items.rows("frames", [6, 8])
        batch["obs"][1, frame].view("u1").flat[-1] ^= 0x80
        assert items.torn_rows("frames", batch) == [8]


def test_the_history_gives_each_whole_line_once(tmp_path):
    diary, history = Diary(tmp_path, 1), History(tmp_path)
    diary.note(0, "store", "added", 1)
    diary.close()
    with (tmp_path / "1.jsonl").open("ab", buffering=0) as file:
        file.write(b'[0, 1, "store", ')
        assert list(history.news()) == [[0, 1, "store", "added", 1]]
        assert list(history.news()) == []
        file.write(b'"added", 2]\n')
        assert list(history.news()) == [[0, 1, "store", "added", 2]]
