"""Inserts that a client joins into one message, in a table that has room for each of them but not for all."""

import contextlib
import threading

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, stats_of

FILM = np.random.default_rng(0).integers(0, 256, (60, 100, 100), np.uint8)
KINDS = {"frames": {"frames": {"obs": 2}}, "ragged": {"ragged": ["obs"]}}
QUOTAS = {"*": 300_000}


@pytest.fixture(scope="module")
def tight_broker():
    with tb.serve(quotas=QUOTAS) as broker:
        yield broker


@contextlib.contextmanager
def joined(replay):
    """Holds the I/O thread, so that the block's inserts all go in one message."""
    held, released = threading.Event(), threading.Event()
    replay._connector.connection.post(lambda: (held.set(), released.wait(PATIENCE)))
    assert held.wait(PATIENCE)
    yield
    released.set()
    replay.flush()


def insert(replay, kind, numbers):
    obs = FILM[numbers]
    replay.insert({"n": np.array(numbers), "obs": list(obs) if kind == "ragged" else obs})


def fill(replay, kind):
    insert(replay, kind, [0, 1])
    replay.flush()
    with joined(replay):
        for start in range(2, 58, 2):
            insert(replay, kind, [start, start + 1])
    insert(replay, kind, [58, 59])
    replay.flush()


def assert_holds_the_newest(replay):
    (page,) = replay.scan(100)
    numbers = page.data["n"].tolist()
    assert 15 < len(numbers) < 30 and numbers == list(range(60 - len(numbers), 60))
    assert (np.array(page.data["obs"]) == FILM[numbers]).all()
    assert set(replay.sample(500).data["n"].tolist()) <= set(numbers)
    assert stats_of(replay)["inserts"] == 60


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_later_evict_the_earlier(connect, tight_broker, kind, alpha):
    client = connect(tight_broker.address)
    fill(replay := client.replay("t", capacity=100, alpha=alpha, **KINDS[kind]), kind)
    assert_holds_the_newest(replay)
    client.store()["headroom"] = np.zeros(25_000, np.uint8)


def test_no_window_starts_at_a_step_that_was_left_out(connect, tight_broker):
    replay = connect(tight_broker.address).replay("t", capacity=100, alpha=1, length=3, frames={"obs": 2})
    stream = replay.stream()
    stream.add({"n": 0, "obs": FILM[0]})
    replay.flush()
    with joined(replay):
        for n in range(1, 60):
            stream.add({"n": n, "obs": FILM[n]})
    windows = replay.sample(200).data
    assert (np.diff(windows["n"]) == 1).all() and windows["n"].min() >= 60 - len(replay) > 30
    assert (windows["obs"] == FILM[windows["n"]]).all()


def test_an_insert_that_cannot_fit_alone_is_still_refused_and_evicts_nothing(connect, tight_broker):
    replay = connect(tight_broker.address).replay("t", capacity=100)
    replay.insert([b"kept"])
    replay.flush()
    with pytest.raises(tb.LimitExceeded, match="has reached the quota"), joined(replay):
        for value in b"before", bytes(400_000), b"after":
            replay.insert([value])
    assert replay.sample(2).data == [b"kept"] * 2


@pytest.mark.system
def test_the_journal_brings_back_what_was_kept(tmp_path):
    with tb.serve(quotas=QUOTAS, data_dir=tmp_path) as broker:
        for kind, settings in KINDS.items():
            with tb.connect(broker.address, namespace=kind) as client:
                fill(client.replay("t", capacity=100, alpha=1, **settings), kind)
    with tb.serve(quotas=QUOTAS, data_dir=tmp_path) as broker:
        for kind in KINDS:
            with tb.connect(broker.address, namespace=kind) as client:
                assert_holds_the_newest(client.replay("t"))
