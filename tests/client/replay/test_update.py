"""Overwriting some fields of items that are in a table."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, total
from tests.episodes import steps
from tests.helpers import numbered, until_waiting


def by_n(replay, field="obs"):
    return {n: row[0] for part in replay.scan(1000) for n, row in zip(part.data["n"], part.data[field], strict=True)}


@pytest.mark.parametrize("width", [3, 100_000], ids=["narrow", "wide"])
def test_the_last_duplicate_wins_and_other_fields_stay(connect, shm, width):
    replay = connect(shm=shm).replay("t", capacity=100)
    replay.insert(numbered(0, 12, width))
    sample = replay.sample(40)
    held = sample.data["obs"].copy()
    replay.update(sample.ids, {"obs": numbered(100, 140, width)["obs"]})
    assert by_n(replay) == {n: n for n in range(12)} | dict(zip(sample.data["n"], range(100, 140), strict=True))
    assert (sample.data["obs"] == held).all(), "a sample that was already drawn has changed"


def test_windows_take_their_latents_back_from_a_learner_that_came_first(connect):
    learner = connect().replay("t", capacity=100, length=3, pad=True)
    with pytest.raises(tb.Timeout):
        learner.sample(1, timeout=0)
    actor = connect().replay("t")
    actor.stream().extend({**steps(range(5)), "state": (torch.zeros(5, 2), torch.zeros(5, 1))}, last=True)
    actor.flush()
    sample = learner.sample(100)
    latents = torch.from_numpy(sample.data["obs"][..., :2]).requires_grad_()
    learner.update(sample.step_ids, {"state": (-latents,)})
    (part,) = learner.scan(10)
    assert part.data["state"][0].tolist() == [[-n, -n] for n in range(1, 6)]
    assert (part.data["state"][1].any(), total(learner, "skipped_updates")) == (False, 0)


def test_a_late_update_never_reaches_the_item_that_took_the_slot(client):
    replay = client.replay("t", capacity=4)
    replay.insert(numbered(0, 4))
    ids = np.concatenate([part.ids for part in replay.scan(4)])
    replay.insert(numbered(4, 8))
    replay.flush()
    replay.update(ids, {"obs": np.full((4, 3), -1, "f")})
    assert (by_n(replay), total(replay, "skipped_updates")) == ({n: n for n in range(4, 8)}, 4)
    replay.delete()
    replay.insert(numbered(0, 4))
    replay.update(ids, {"obs": np.full((4, 3), -1, "f")})
    assert by_n(replay) == {n: n for n in range(4)}


def test_one_id_takes_one_step(client):
    replay = client.replay("t", capacity=4)
    replay.insert(numbered(0, 1))
    replay.update(replay.sample(1).ids[0], {"n": 7})
    assert by_n(replay) == {7: 0}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"nope": np.zeros(2)}, "'nope' is not a field"),
        ({"obs": np.full((2, 3), 1e300)}, "'obs' has dtype float64"),
        ({"obs": np.zeros((2, 4), "f")}, r"'obs' has items of shape \(4,\)"),
        ({"obs": np.zeros((3, 3), "f")}, "'obs' has 3 items, but 'n' has 2"),
        ({"n": np.zeros(3, int)}, r"the ids have shape \(2,\)"),
        ({"image": np.zeros((2, 4, 4), "B")}, "'image' .* cannot be overwritten"),
        ({"text": ["a", "b"]}, "'text' .* cannot be overwritten"),
    ],
)
def test_a_bad_field_changes_nothing(client, fields, words):
    replay = client.replay("t", capacity=4, frames={"image": 2})
    replay.insert({**numbered(0, 2), "image": np.ones((2, 4, 4), "B"), "text": ["a", "b"]})
    with pytest.raises(tb.Invalid, match=words):
        replay.update(replay.sample(2).ids, {"n": np.full(2, 9), **fields})
    assert by_n(replay) == {0: 0, 1: 1}


@one_broker
def test_an_update_does_not_wait_behind_inserts_that_the_limiter_holds(client):
    replay = client.replay("t", capacity=100, samples_per_insert=1, slack=0)
    for start in 0, 10:
        replay.insert(numbered(start, start + 10))
    until_waiting(replay)
    (part,) = replay.scan(10)
    replay.update(part.ids, {"obs": np.ones((10, 3), "f")})
    assert by_n(replay) == dict.fromkeys(range(10), 1)
