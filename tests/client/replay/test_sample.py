"""Samples and the prefetching iterator."""

import gc
import itertools
import threading

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, table_states, total, until_samples_wait
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until


@pytest.fixture
def replay(client):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 4))
    return replay


def test_a_uniform_sample_has_ids_weights_and_probabilities(replay):
    sample = replay.sample(6)
    assert (sample.ids.dtype, sample.ids.shape) == (np.int64, (6,))
    np.testing.assert_array_equal(sample.weights, np.ones(6, np.float32), strict=True)
    np.testing.assert_array_equal(sample.probabilities, np.full(6, 0.25, np.float32), strict=True)


def test_a_table_of_tensors_gives_tensors_throughout(client):
    replay = client.replay("t", capacity=10)
    replay.insert(torch.ones(2, 3))
    sample = replay.sample(5)
    assert (sample.ids.dtype, sample.weights.dtype, sample.data.shape) == (torch.int64, torch.float32, (5, 3))


def test_a_batch_may_be_larger_than_the_capacity(replay):
    assert sorted(set(replay.sample(1000).data["n"])) == [0, 1, 2, 3]


def test_an_id_names_one_item_for_ever(client):
    replay, items = client.replay("t", capacity=3), {}
    for n in range(0, 24, 2):
        if n % 8 == 0:
            replay.delete()
        replay.insert(numbered(n, n + 2))
        sample = replay.sample(64)
        for key, item in zip(sample.ids, sample.data["n"], strict=True):
            assert items.setdefault(key, item) == item


@pytest.mark.parametrize("width", [3, 300_000])
def test_writing_to_a_sample_changes_nothing_else(connect, shm, width):
    replay = connect(shm=shm).replay("t", capacity=2)
    replay.insert(numbered(5, 6, width))
    first, second = replay.sample(2), replay.sample(2)
    first.data["obs"][:] = first.weights[:] = first.ids[:] = -1
    assert (second.data["obs"] == 5).all()
    assert contents(replay) == [5]


@one_broker
def test_samples_outlive_later_samples_the_client_and_the_broker(connect, broker):
    held = []
    for shm, width in itertools.product((True, False), (3, 300_000)):
        with connect(broker.address, shm=shm) as client:
            replay = client.replay(f"t{shm}{width}", capacity=1)
            for n in range(4):
                replay.insert(numbered(n, n + 1, width))
                held.append((n, replay.sample(2).data["obs"][1:]))
    broker.close()
    gc.collect()
    assert all((obs == n).all() for n, obs in held)


@pytest.mark.parametrize("size", [0, -1, 2.5, "8", None, True])
def test_a_batch_size_must_be_a_positive_whole_number(replay, size):
    with pytest.raises(tb.Invalid, match="batch size"):
        replay.sample(size)
    with pytest.raises(tb.Invalid, match="batch size"):
        replay.batches(size)


@pytest.mark.parametrize("beta", [-0.1, float("nan"), float("inf"), "0.4"])
def test_beta_must_be_finite_and_not_negative(replay, beta):
    with pytest.raises(tb.Invalid, match="beta"):
        replay.sample(1, beta=beta)
    with pytest.raises(tb.Invalid, match="beta"):
        next(replay.batches(1, beta=lambda: beta))


def test_an_enormous_batch_is_refused_with_the_limit(replay):
    with pytest.raises(tb.LimitExceeded, match="sample_bytes"):
        replay.sample(10**12)


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_an_iterator_samples_exactly_prefetch_batches_ahead(replay, prefetch):
    with replay.batches(8, prefetch=prefetch) as batches:
        assert [len(sample.ids) for sample in itertools.islice(batches, 3)] == [8, 8, 8]
        until(lambda: total(replay, "samples") >= 8 * (3 + prefetch))
        assert total(replay, "samples") == 8 * (3 + prefetch)


def test_a_callable_beta_anneals_batch_by_batch(client):
    replay = client.replay("t", capacity=2, alpha=1.0)
    replay.insert(numbered(0, 2), [1.0, 4.0])
    betas = itertools.count(0, 0.5)
    with replay.batches(500, beta=lambda: next(betas)) as batches:
        assert [sample.weights.min() for sample in itertools.islice(batches, 3)] == [1, 0.5, 0.25]


def test_an_iterator_goes_on_after_a_timeout(client):
    replay = client.replay("t", capacity=10)
    batches = replay.batches(2, timeout=0.01)
    with pytest.raises(tb.Timeout):
        next(batches)
    replay.insert(numbered(7, 8))
    replay.flush()
    assert next(batches).data["n"].tolist() == [7, 7]


def test_closing_an_iterator_from_another_thread_stops_its_consumer(client):
    replay = client.replay("t", capacity=10)
    batches = replay.batches(2, prefetch=3)
    consumer = in_thread(list, batches)
    until_samples_wait(replay, 3)
    batches.close()
    assert consumer.result(PATIENCE) == []
    until_samples_wait(replay, 0)


def test_dropping_an_iterator_withdraws_its_requests(client):
    replay = client.replay("t", capacity=10, samples_per_insert=1, slack=0)
    replay.insert(numbered(0, 1))
    for _ in replay.batches(5, prefetch=3):
        until_samples_wait(replay, 3)
        break
    until_samples_wait(replay, 0)
    assert total(replay, "samples") == 5


def test_batches_beyond_the_reply_window_keep_coming(connect):
    replay = connect(shm=False).replay("t", capacity=2)
    replay.insert(np.full((1, 1 << 20), 3, np.uint8))
    with replay.batches(24, prefetch=4) as batches:
        assert [sample.data[-1, -1] for sample in itertools.islice(batches, 5)] == [3] * 5


def test_a_prefetching_iterator_lets_its_learners_updates_share_messages(client, monkeypatch):
    monkeypatch.setattr("tensorbroker.client.batcher.Batcher.linger", 10 * PATIENCE)
    replay = client.replay("t", capacity=10, alpha=1.0)
    replay.insert(numbered(0, 4))
    ids = replay.sample(1).ids
    replay.update_priorities(ids, [1])  # The first goes at once, and those after it linger.
    replay.flush()
    with replay.batches(1, prefetch=4) as batches:
        for _ in range(3):
            replay.update_priorities(ids, [1])
            next(batches)
        lingering = [len(state.updates._queue) for state in table_states(replay)]
    assert sum(lingering) == 3
    replay.flush()
    assert total(replay, "updates") == 4


@pytest.fixture
def quick(monkeypatch):
    """Any learner counts as quick, however busy the machine is."""
    monkeypatch.setattr("tensorbroker.client.batcher.Batcher.linger", 10 * PATIENCE)


@one_broker
@pytest.mark.parametrize("prefetch", [2, 3, 4])
def test_a_quick_learners_batch_lacks_at_most_twice_prefetch_updates(client, quick, prefetch):
    replay = client.replay("t", capacity=100, alpha=1.0)
    replay.insert(np.arange(100), np.eye(100)[0])
    ids = next(replay.scan(100)).ids
    with replay.batches(2, prefetch=prefetch) as batches:
        for updates in range(99):
            assert updates - next(batches).data[0] <= 2 * prefetch
            replay.update_priorities(ids, np.eye(100)[updates + 1])
        assert batches._prefetcher._source.together == prefetch


@one_broker
@pytest.mark.parametrize(("prefetch", "taken"), [*((4, taken) for taken in range(30, 34)), (32, 20), (32, 100)])
@pytest.mark.parametrize("how", ["flushes", "slows down"])
def test_batches_that_were_drawn_early_are_dropped_once_the_learner(client, quick, monkeypatch, how, prefetch, taken):
    replay = client.replay("t", capacity=2, alpha=1.0)
    replay.insert(np.arange(2), [1, 0])
    ids = next(replay.scan(2)).ids
    with replay.batches(2, prefetch=prefetch) as batches:
        assert [next(batches).data[0] for _ in range(taken)] == [0] * taken
        replay.update_priorities(ids, [0, 1])
        if how == "flushes":
            replay.flush()
        else:
            monkeypatch.setattr("tensorbroker.client.batcher.Batcher.linger", 0)
            assert len(replay) == 2  # This sends the update.
        assert [next(batches).data[0] for _ in range(3 * prefetch)][prefetch:] == [1] * 2 * prefetch


@one_broker
def test_a_learner_that_is_quick_only_in_short_bursts_wastes_few_draws(client, quick):
    replay = client.replay("t", capacity=1)
    replay.insert(np.zeros(1))
    with replay.batches(1, prefetch=4) as batches:
        for _ in range(20):
            assert len(list(itertools.islice(batches, 20))) == 20
            replay.flush()
        assert stats_of(replay)["samples"] <= 400 + 4 * 4


def test_a_quick_learner_goes_on_in_a_table_whose_batches_fit_only_singly(quick):
    with tb.serve(limits={"sample_bytes": 100_000}) as broker, tb.connect(broker.address) as client:
        replay = client.replay("t", capacity=1)
        replay.insert(np.zeros((1, 1), np.uint8))
        with replay.batches(2, prefetch=2) as batches:
            assert len(list(itertools.islice(batches, 40))) == 40
            with tb.connect(broker.address) as other:
                other.reset()
                other.replay("t", capacity=1).insert(np.zeros((1, 30_000), np.uint8))
            assert [next(batches).data.shape for _ in range(40)][-1] == (2, 30_000)


@one_broker
def test_a_quick_learner_that_has_run_out_counts_as_idle(client, quick):
    replay = client.replay("t", capacity=4, length=4)
    replay.stream().extend(np.arange(4), last=True)
    with replay.batches(1, prefetch=4, timeout=PATIENCE) as batches:
        assert len(list(itertools.islice(batches, 40))) == 40
        replay.stream().extend(np.arange(2))  # This evicts the start of the only window.
        assert len(replay) == 4
        learner = in_thread(list, batches)
        until(lambda: stats_of(replay)["idle_consumers"] == 1)
    learner.result(PATIENCE)


@one_broker
@pytest.mark.parametrize("length", [None, 2])
def test_small_batches_that_share_a_request_are_samples_of_their_own(client, quick, length):
    replay = client.replay("t", capacity=1000, alpha=1.0, length=length)
    replay.stream().extend(np.arange(1000), priorities=np.arange(1.0, 1001))
    with replay.batches(3, beta=0.5, prefetch=6) as batches:
        samples = [next(batches) for _ in range(200)]
        assert batches._prefetcher._source.together == 6
        assert stats_of(replay)["samples"] <= (200 + 2 * 6) * 3 * (length or 1)
    for sample in samples:
        priorities = sample.data.reshape(3, -1)[:, 0] + 1
        assert np.allclose(sample.weights, (priorities.min() / priorities) ** 0.5) and sample.weights.max() == 1
        assert np.allclose(sample.probabilities, priorities / 500_000, rtol=0.01)
        assert len(set(sample.ids - priorities)) == 1
        sample.data[...] = -1  # No later sample may see this.
    assert len({tuple(sample.ids) for sample in samples}) == 200


def test_a_reset_drops_batches_that_shared_a_request(client, quick):
    replay = client.replay("t", capacity=8)
    replay.insert(np.zeros(1))
    with replay.batches(2, prefetch=8) as batches:
        for value in range(1, 5):
            assert all(next(batches).data.tolist() == [value - 1] * 2 for _ in range(20 + value))
            client.reset()
            replay.insert(np.full(1, float(value)))
            assert len(replay) == 1  # This sends the insert. A flush would drop the batches by itself.


@pytest.mark.parametrize("frames", [None, {"obs": 1}])
def test_a_batch_that_two_threads_gather_is_whole(client, frames):
    replay = client.replay("t", capacity=64, frames=frames, compress=False if frames else None)
    replay.insert({"obs": np.arange(64, dtype=np.int32).repeat(5000).reshape(64, -1), "n": np.arange(64)})
    for count in 105, 211, 1000:
        data = replay.sample(count).data
        assert (data["obs"] == data["n"][:, None]).all()


@one_broker
def test_batches_that_two_threads_expand_keep_their_order_and_the_threads_end(client):
    def prefetchers():
        return {thread for thread in threading.enumerate() if thread.name == "tensorbroker-prefetch"}

    before, replay, betas = prefetchers(), client.replay("t", capacity=2, alpha=1, frames={"obs": 1}), itertools.count()
    replay.insert({"obs": np.arange(2, dtype=np.uint8).repeat(5000).reshape(2, -1)}, [1, 2])
    with replay.batches(500, beta=lambda: next(betas) / 1e4, prefetch=8) as batches:
        for index, sample in enumerate(batches):
            assert (sample.data["obs"] == (sample.probabilities > 0.5)[:, None]).all()
            assert sample.weights.min() == pytest.approx(0.5 ** (index / 1e4))
            if index > 20 and len(prefetchers() - before) == 2:
                break
    assert not prefetchers() - before
