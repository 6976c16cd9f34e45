"""`min_size` and the rate limiter: who waits, what they are told, and how the wait ends."""

import contextlib
import itertools

import numpy as np
import pytest

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, total, until_samples_wait, waiting_samples
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until, until_waiting


@pytest.fixture(params=["min_size", "rate limiter"])
def starved(request, client):
    """A table that serves no sample until it gets ten more items, and the words that say why."""
    if request.param == "min_size":
        replay = client.replay("t", capacity=100, min_size=12)
        replay.insert(numbered(0, 2))
        replay.flush()
        return replay, r"'t' holds 2 of min_size 12( on its 2 shards)?; last insert \d+ s ago"
    replay = client.replay("t", capacity=100, samples_per_insert=1, slack=0)
    replay.insert(numbered(0, 1))
    replay.sample(10)
    return replay, "rate limiter .* 10 samples ahead of samples_per_insert 1"


def fill(replay):
    """Inserts until the client's credit is spent, and returns how many items that took."""
    replay.insert(numbered(0, 1))
    for n in range(1, 10_000):
        try:
            replay.insert(numbered(n, n + 1), timeout=0)
        except tb.Timeout:
            return n
    pytest.fail("nothing holds the writer back")


def test_a_blocked_sample_is_served_by_the_insert_that_allows_it(starved):
    replay, _ = starved
    sample = in_thread(replay.sample, 3)
    until_samples_wait(replay)
    replay.insert(numbered(0, 9))
    replay.flush()
    assert waiting_samples(replay) == 1
    replay.insert(numbered(0, 1))
    assert len(sample.result(PATIENCE).ids) == 3


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_a_blocked_sample_times_out_and_says_why(starved, timeout):
    replay, why = starved
    with pytest.raises(tb.Timeout, match=why):
        replay.sample(3, timeout=timeout)
    assert waiting_samples(replay) == 0


def test_a_blocked_iterator_times_out_and_says_why(starved):
    replay, why = starved
    with pytest.raises(tb.Timeout, match=why):
        next(replay.batches(3, timeout=0))


def test_finish_releases_blocked_learners(starved, connect):
    replay, _ = starved
    sample, loop = in_thread(replay.sample, 3), in_thread(list, replay.batches(3, prefetch=2))
    until_samples_wait(replay, 3)
    connect().finish()
    assert isinstance(sample.exception(PATIENCE), tb.Finished)
    assert loop.result(PATIENCE) == []


def test_closing_the_client_releases_a_blocked_learner(starved, client):
    replay, _ = starved
    sample = in_thread(replay.sample, 3)
    until_samples_wait(replay)
    client.close()
    with pytest.raises(tb.Error, match="closed"):
        sample.result(PATIENCE)


def test_a_poll_is_served_when_there_is_data(client):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(4, 5))
    replay.flush()
    assert replay.sample(1, timeout=0).data["n"] == 4


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_timeout_must_be_a_number_of_seconds(client, timeout):
    with pytest.raises(tb.Invalid, match="timeout"):
        client.replay("t", capacity=10).sample(1, timeout=timeout)


@one_broker
def test_a_long_wait_logs_what_it_waits_for(connect, brisk_broker, caplog):
    replay = connect(brisk_broker.address).replay("t", capacity=10, min_size=5)
    sample = in_thread(replay.sample, 1)
    until(lambda: "holds 0 of min_size 5; no insert yet" in caplog.text)
    replay.insert(numbered(0, 5))
    assert len(sample.result(PATIENCE).ids) == 1


@one_broker
@pytest.mark.system
def test_a_wait_for_data_outlasts_the_lease_and_the_connection_timeout(connect, brisk_broker, caplog):
    replay = connect(brisk_broker.address, timeout=2).replay("t", capacity=10)
    sample = in_thread(replay.sample, 1)
    until(lambda: caplog.text.count("no insert yet") >= 4 or sample.done())  # the fourth report is after 3 s
    replay.insert(numbered(0, 1))
    assert len(sample.result(PATIENCE).ids) == 1


@one_broker
def test_a_writer_that_is_ahead_times_out_and_that_insert_is_not_applied(client):
    replay = client.replay("t", capacity=100, samples_per_insert=1, slack=2)
    accepted = fill(replay)
    assert total(replay, "inserts") == 4
    with pytest.raises(tb.Timeout, match=r"rate limiter .* 3 samples behind"):
        replay.flush(timeout=0)
    replay.sample(accepted - 1)
    replay.flush()
    replay.insert(numbered(50, 90))
    replay.flush()
    assert total(replay, "inserts") == accepted + 40


@one_broker
def test_blocked_inserts_keep_their_order(client):
    replay = client.replay("t", capacity=100, samples_per_insert=1000, slack=0)
    accepted = fill(replay)
    replay.sample(1000 * (accepted - 2))
    replay.flush()
    assert contents(replay) == list(range(accepted))


def test_blocked_inserts_hold_up_nothing_else_of_that_client(client):
    replay = client.replay("t", capacity=100, alpha=1.0, samples_per_insert=1, slack=2)
    fill(replay)
    assert client.weights("w").publish(np.ones(3)) == 1
    other = client.replay("other", capacity=10)
    other.insert(numbered(0, 2))
    assert contents(other) == [0, 1]
    replay.update_priorities(replay.sample(1).ids, [2])
    until(lambda: total(replay, "updates") == 1)


def test_finish_releases_a_blocked_writer(connect):
    replay = connect().replay("t", capacity=100, samples_per_insert=1, slack=0)
    writer = in_thread(lambda: [replay.insert(numbered(0, 1)) for _ in itertools.count()])
    until_waiting(replay)
    connect().finish()
    assert isinstance(writer.exception(PATIENCE), tb.Finished)


@pytest.mark.parametrize(("inserted", "sampled", "slack"), [(1, 8, 16), (50, 3, 0), (2, 200, 1)])
@one_broker
def test_the_ratio_holds_and_never_deadlocks_whatever_the_batch_sizes(connect, inserted, sampled, slack):
    settings = {"capacity": 64, "min_size": 10, "samples_per_insert": 4, "slack": slack}
    actor, learner = connect(), connect()
    replay = learner.replay("t", **settings)

    def act():
        with contextlib.suppress(tb.Finished):
            while True:
                actor.replay("t", **settings).insert(numbered(0, inserted))

    acting = in_thread(act)
    for _ in itertools.islice(replay.batches(sampled), 20):
        figures = stats_of(replay)
        assert -slack - sampled <= (figures["inserts"] - 10) * 4 - figures["samples"] <= slack + 4 * inserted
    learner.finish()
    acting.result(PATIENCE)


def test_a_limited_iterator_does_not_wait_for_its_own_clients_inserts_to_linger(client, monkeypatch):
    monkeypatch.setattr("tensorbroker.client.batcher.Batcher.linger", 10 * PATIENCE)
    replay = client.replay("t", capacity=100, samples_per_insert=4, slack=4)
    with replay.batches(4, timeout=PATIENCE) as batches:
        for step in range(20):
            replay.insert(numbered(step, step + 1))
            assert next(batches).data["n"].max() <= step
