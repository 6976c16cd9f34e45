"""Priorities, as a client gives them and sees their effect."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, total
from tests.helpers import numbered


def table(client, priorities, *, capacity=None, alpha=1.0):
    replay = client.replay("t", capacity=capacity or len(priorities), alpha=alpha)
    replay.insert(numbered(0, len(priorities)), priorities)
    return replay


def chances(replay):
    """The probability of each item that can be drawn. None of these tests has one below 1%."""
    replay.flush()
    sample = replay.sample(4000)
    return dict(zip(sample.data["n"].tolist(), sample.probabilities.tolist(), strict=True))


def ids_of(replay):
    sample = replay.sample(4000)
    return sample.ids[np.unique(sample.data["n"], return_index=True)[1]]


@pytest.mark.parametrize("capacity", [5, 7, 5000])
def test_frequencies_follow_priority_to_the_alpha(client, capacity):
    priorities, draws = np.array([1.0, 2.0, 0.0, 10.0, 40.0]), 100_000
    sample = table(client, priorities, capacity=capacity, alpha=0.6).sample(draws)
    expected = priorities**0.6 / (priorities**0.6).sum()
    counts = np.bincount(sample.data["n"], minlength=5)
    assert (abs(counts - draws * expected) <= 7 * np.sqrt(draws * expected)).all()
    np.testing.assert_allclose(sample.probabilities, expected[sample.data["n"]], rtol=1e-6)


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_weights_are_the_inverse_probability_to_the_beta_over_the_largest(client, beta):
    sample = table(client, [1, 2, 5]).sample(100, beta=beta)
    raw = sample.probabilities**-beta
    np.testing.assert_allclose(sample.weights, raw / raw.max(), rtol=1e-5)
    assert (sample.weights.dtype, sample.weights.max()) == (np.float32, 1)


def test_a_table_of_zero_priorities_samples_uniformly(client):
    assert chances(table(client, [0, 0], capacity=9)) == {0: 0.5, 1: 0.5}


@one_broker
def test_without_priorities_an_item_gets_one_at_first_and_then_the_highest(client):
    replay = client.replay("t", capacity=10, alpha=1.0)
    replay.insert(numbered(0, 1))
    replay.insert(numbered(1, 2), [3])
    replay.insert(numbered(2, 3))
    assert chances(replay) == pytest.approx({0: 1 / 7, 1: 3 / 7, 2: 3 / 7})


@pytest.mark.parametrize(
    "given",
    [
        [1, 3],
        (1.0, 3.0),
        np.array([1, 3], np.uint8),
        np.array([[1], [3]], np.float16),
        torch.tensor([1.0, 3.0], requires_grad=True) * 1,
        torch.tensor([1.0, 3.0], dtype=torch.bfloat16),
    ],
    ids=["list", "tuple", "integers", "column", "gradient", "bfloat16"],
)
def test_priorities_come_in_many_forms(client, given):
    replay = table(client, given)
    assert chances(replay) == {0: 0.25, 1: 0.75}
    replay.update_priorities(torch.from_numpy(ids_of(replay)).flip(0), given)
    assert chances(replay) == {0: 0.75, 1: 0.25}


@pytest.mark.parametrize("bad", [[5, np.nan], [5, np.inf], [5, -1e-9], [5], 5, ["a", "b"], [[1, 2], [3]]], ids=str)
def test_bad_priorities_raise_and_change_nothing(client, bad):
    replay = table(client, [1, 3], capacity=10)
    with pytest.raises(tb.Invalid, match="priorities"):
        replay.insert(numbered(2, 4), bad)
    with pytest.raises(tb.Invalid, match="priorities"):
        replay.update_priorities(ids_of(replay), bad)
    assert chances(replay) == {0: 0.25, 1: 0.75}


def test_ids_must_be_integers(client):
    replay = table(client, [1, 3])
    with pytest.raises(tb.Invalid, match="ids must be integers"):
        replay.update_priorities(ids_of(replay).astype(float), [1, 1])


def test_a_uniform_table_refuses_priorities(client):
    replay = client.replay("t", capacity=10)
    with pytest.raises(tb.Invalid, match="alpha"):
        replay.insert(numbered(0, 1), [1])
    replay.insert(numbered(0, 1))
    with pytest.raises(tb.Invalid, match="alpha"):
        replay.update_priorities(replay.sample(1).ids, [1])
    assert len(replay) == 1


def test_an_update_for_an_evicted_id_is_counted_and_spares_the_slots_new_item(client):
    replay = table(client, [1, 1])
    ids = ids_of(replay)
    replay.insert(numbered(2, 3), [1])
    replay.update_priorities(ids, [1000, 3])
    assert chances(replay) == {1: 0.75, 2: 0.25}
    assert (total(replay, "updates"), total(replay, "skipped_updates")) == (1, 1)


def test_ids_from_before_a_reset_or_from_nowhere_are_skipped(client):
    ids = ids_of(table(client, [1, 1]))
    client.reset()
    replay = table(client, [1, 3])
    replay.update_priorities([*ids, -1, 0, 2**63 - 1, -(2**63)], [9] * 6)
    assert chances(replay) == {0: 0.25, 1: 0.75}
    assert total(replay, "skipped_updates") == 6


def test_of_duplicate_ids_the_last_wins(client):
    replay = table(client, [1, 1])
    first, _ = ids_of(replay)
    replay.update_priorities([first] * 3, [100, 0, 3])
    assert chances(replay) == {0: 0.75, 1: 0.25}


def test_of_many_pipelined_updates_the_last_wins(client):
    replay = table(client, [1, 1])
    ids = ids_of(replay)
    for priority in range(500, 2, -1):
        replay.update_priorities(ids[:1], [priority])
    assert chances(replay) == {0: 0.75, 1: 0.25}


def test_changing_the_arguments_after_an_update_changes_nothing(client):
    replay = table(client, [1, 1])
    ids, priorities = np.tile(ids_of(replay), 50_000), np.tile([1.0, 3.0], 50_000)
    replay.update_priorities(ids, priorities)
    ids[:], priorities[:] = 0, 0
    assert chances(replay) == {0: 0.25, 1: 0.75}


@pytest.mark.parametrize("narrow", [np.int32, np.uint32])
def test_ids_that_were_narrowed_are_refused(client, narrow):
    replay = client.replay("t", capacity=4, alpha=1)
    replay.insert(numbered(0, 4))
    ids = replay.sample(2).ids.astype(narrow)
    for given in [ids, ids.tolist()] if abs(int(ids[0])) > 1 << 16 else [ids]:
        with pytest.raises(tb.Invalid, match="lost their high bits"):
            replay.update_priorities(given, [1, 1])
