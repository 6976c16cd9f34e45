"""Opening is idempotent and lazy, and settings are compared."""

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until


def test_a_new_table_has_the_documented_defaults(client):
    defaults = {"max_bytes": None, "alpha": 0.0, "min_size": 1, "samples_per_insert": None, "slack": None}
    assert client.replay("t", capacity=10).settings.items() >= {"capacity": 10, **defaults}.items()


def test_only_the_settings_passed_are_compared(connect):
    settings = connect().replay("t", capacity=10, alpha=0.6, min_size=2).settings
    for passed in {}, {"capacity": 10}, {"capacity": 1e1, "alpha": 0.6}, {"min_size": np.int64(2), "alpha": None}:
        assert connect().replay("t", **passed).settings == settings


@pytest.mark.parametrize(
    ("passed", "both"),
    [
        ({"capacity": 20}, "capacity=10.*capacity=20"),
        ({"alpha": 0}, r"alpha=0\.6.*alpha=0\.0"),
        ({"max_bytes": 99}, "max_bytes=None.*max_bytes=99"),
        ({"like": np.zeros(4)}, r"\(4,\).*\(3,\)"),
    ],
)
def test_a_conflict_shows_both_values(client, passed, both):
    assert len(client.replay("t", capacity=10, alpha=0.6, like=np.zeros(3))) == 0
    with pytest.raises(tb.Invalid, match=both):
        len(client.replay("t", **passed))


def test_calls_on_a_name_alone_wait_for_the_creator(connect):
    client = connect(name="early")
    sample = in_thread(client.replay("t").sample, 2)
    insert = in_thread(client.replay("t").insert, numbered(3, 4))
    until(lambda: [peer for peer in client.stats()["clients"] if (peer["name"], peer["waiting"]) == ("early", 2)])
    connect().replay("t", capacity=10)
    insert.result(PATIENCE)
    assert sample.result(PATIENCE).data["n"].tolist() == [3, 3]


def test_waiting_for_the_creator_times_out_and_says_so(client):
    client.stats()
    with pytest.raises(tb.Timeout, match="nobody has created replay 't'"):
        client.replay("t").sample(1, timeout=0)
    with pytest.raises(tb.Timeout, match="nobody has created replay 't'"):
        client.replay("t").insert(numbered(0, 1), timeout=0)


def test_handles_open_before_the_broker_starts(connect, vacant_address):
    client = connect(vacant_address)
    replay, weights = client.replay("t", capacity=10), client.weights("w")
    assert replay and weights and weights.subscribe()
    insert = in_thread(replay.insert, numbered(0, 2))
    with tb.serve(bind=vacant_address):
        insert.result(PATIENCE)
        assert contents(replay) == [0, 1]


def test_an_empty_table_is_truthy(client):
    replay = client.replay("t", capacity=10)
    assert len(replay) == 0
    assert replay


def test_names_of_different_kinds_do_not_collide(client):
    client.replay("x", capacity=10).insert(numbered(0, 2))
    client.weights("x").publish(1)
    client.weights("x").delete()
    assert len(client.replay("x")) == 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"capacity": 10, "min_size": 11}, "min_size 11 is above capacity 10"),
        ({"capacity": 10, "samples_per_insert": 0}, "never let the learner sample"),
        ({"capacity": 10, "slack": 5}, "samples_per_insert, which is not set"),
        ({"max_bytes": 100, "min_size": 6}, "5 items of 20 bytes, fewer than min_size 6"),
        ({"max_bytes": 19}, "0 items of 20 bytes"),
        ({"capacity": 0}, "capacity"),
        ({"capacity": 1.5}, "capacity"),
        ({"capacity": 10, "alpha": -1}, "alpha"),
        ({"capacity": 10, "alpha": float("nan")}, "alpha"),
        ({"capacity": 10, "min_size": 0}, "min_size"),
        ({"capacity": 10, "like": {"n": "text"}}, "'n'"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused_with_the_reason(client, settings, reason):
    with pytest.raises(tb.Invalid, match=reason):
        client.replay("t", **settings).insert(numbered(0, 1))


@pytest.mark.parametrize("name", ["", None, 3, b"t", "\ud800"], ids=ascii)
def test_a_name_must_be_text(client, name):
    with pytest.raises(tb.Invalid):
        client.replay(name, capacity=1)


def test_any_text_is_a_name_up_to_the_limit(client):
    replay = client.replay("../é \n\0", capacity=3)
    assert len(replay) == 0
    assert stats_of(replay)["capacity"] == 3
    with pytest.raises(tb.LimitExceeded, match="name_length"):
        len(client.replay("x" * 2000, capacity=1))
