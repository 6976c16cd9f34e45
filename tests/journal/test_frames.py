"""A restart gives a table of frames back whole, however tight its memory, or does not start."""

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import stats_of
from tests.journal.harness import image

FRAMES = {"obs": 2}


def overlapping(film, start, stop):
    return {"obs": film[np.arange(start, stop)[:, None] + np.arange(4)]}


def figures(replay):
    replay.flush()
    return {key: stats_of(replay)[key] for key in ("size", "bytes")}


def test_frames_that_many_writers_shared_are_shared_again(site, client, connect):
    rng = np.random.default_rng(0)
    settings = {"capacity": 80_000, "max_bytes": 7_000_000, "frames": FRAMES}
    writers = [connect(site.address).replay("t", **settings) for _ in range(8)]
    films = rng.integers(256, size=(len(writers), 600, 15, 4, 8), dtype=np.uint8)
    for step in range(3):  # each insert is one step of 600 environments
        for writer, film in zip(writers, films, strict=True):
            writer.insert({"obs": film[:, step : step + 12]})
            writer.flush()
    before = figures(writers[0])
    site.restart("kill")
    assert figures(client.replay("t")) == before
    sampled = client.replay("t").sample(64).data["obs"]
    stacks = {film[env, step : step + 12].tobytes() for film in films for env in range(600) for step in range(3)}
    assert {stack.tobytes() for stack in sampled} <= stacks


@pytest.fixture
def full(site, client):
    """A table that evicts at the memory limit, beside a store that lives in the headroom."""
    site.restart("stop", max_memory="8MB")
    film = np.random.default_rng(0).integers(256, size=(3000, 64, 64), dtype=np.uint8)
    replay = client.replay("t", capacity=10_000, frames=FRAMES)
    for start in range(0, 2900, 20):
        replay.insert(overlapping(film, start, start + 20))
        replay.flush()
    client.store()["k"] = np.ones(500_000, np.uint8)
    assert stats_of(replay)["evictions"]
    return replay


@pytest.mark.parametrize("max_memory", ["8MB", "100MB"])
def test_a_table_at_the_memory_limit_comes_back_whole(site, full, max_memory):
    size = len(full)
    site.restart("kill", max_memory=max_memory)
    assert len(full) == size


def test_less_memory_than_its_frames_need_stops_the_start(site, full):
    size = len(full)
    site.stop()
    before = image(site.path)
    with pytest.raises(tb.LimitExceeded, match="does not fit this broker"):
        site.start(max_memory="4MB")
    assert image(site.path) == before
    site.start()
    assert len(full) == size


def test_a_queue_still_moves_batches_beside_a_table_at_the_memory_limit(client, full):
    del client.store()["k"]
    queue = client.queue("q", capacity=8)
    for _ in range(4):
        queue.put(np.ones(50_000, np.uint8), timeout=0)
    assert next(queue.batches(4)).shape == (4, 50_000)
