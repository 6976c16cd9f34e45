"""`max_memory`, and the bounds on what blocked writers make the broker hold."""

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tests.helpers import numbered, stats_of, until, until_waiting

ROW = np.zeros(1_000_000, np.uint8)


@pytest.fixture(scope="module")
def small_broker():
    with tb.serve(max_memory="20MB") as broker:
        yield broker


@pytest.fixture
def client(connect, small_broker):
    client = connect(small_broker.address, shm=False)
    yield client
    client.reset()


def test_a_table_that_cannot_fit_is_refused_with_the_figures(client):
    with pytest.raises(tb.LimitExceeded, match=r"21,000,000 bytes.*max_memory 20,000,000"):
        client.replay("t", capacity=21).insert(ROW[None])
    assert client.stats()["broker"]["bytes"] == 0


def test_a_table_that_was_refused_for_its_size_can_be_opened_smaller(client):
    with pytest.raises(tb.LimitExceeded):
        len(client.replay("t", capacity=21, like=ROW))
    assert len(client.replay("t", capacity=2, like=ROW)) == 0


@pytest.mark.parametrize("how", ["reset", "delete"])
def test_tables_share_the_limit_and_give_their_bytes_back(client, how):
    first = client.replay("first", capacity=15, like=ROW)
    assert len(first) == 0
    with pytest.raises(tb.LimitExceeded):
        len(client.replay("second", capacity=15, like=ROW))
    client.reset() if how == "reset" else first.delete()
    assert len(client.replay("second", capacity=15, like=ROW)) == 0


def test_weights_that_cannot_fit_leave_the_last_version(connect, client, small_broker, shm):
    weights = connect(small_broker.address, shm=shm).weights("w")
    weights.publish("small")
    held = client.stats()["broker"]["bytes"]
    with pytest.raises(tb.LimitExceeded, match="max_memory"):
        weights.publish(np.zeros(21_000_000, np.uint8))
    assert weights.subscribe().latest().data == "small"
    assert client.stats()["broker"]["bytes"] == held


def test_old_versions_do_not_count_against_the_limit(client):
    weights = client.weights("w")
    assert [weights.publish(np.zeros(6_000_000, np.uint8)) for _ in range(5)] == [1, 2, 3, 4, 5]


def test_writers_whose_data_a_crowded_broker_dropped_are_asked_again_as_often_as_needed(connect):
    limited, width = {"capacity": 8, "samples_per_insert": 1, "slack": 0}, 900_000  # 3.6 MB, so one message each
    hog = connect(shm=False)
    for name in range(10):
        table = hog.replay(f"hog-{name}", **limited)
        table.insert(numbered(0, 2, width))
        table.flush()
        for _ in range(2):
            table.insert(numbered(0, 1, width))
    replay = connect().replay("t", **limited)
    replay.insert(numbered(0, 2, width))
    replay.flush()
    writers = [connect(shm=False).replay("t") for _ in range(3)]
    until(lambda: hog.stats()["broker"]["waiting_bytes"] > 64_000_000)
    for n, writer in enumerate(writers, 2):
        writer.insert(numbered(n, n + 1, width))
    until_waiting(replay, 3)
    assert hog.stats()["broker"]["waiting_bytes"] <= 64 << 20
    for inserts in 3, 4, 5:  # each sample makes room for one, and all three are asked for their data
        replay.sample(1)
        until(lambda: (figures := stats_of(replay))["inserts"] + figures["waiting"] == 5, timeout=20)
        until(lambda inserts=inserts: stats_of(replay)["inserts"] == inserts, timeout=20)


def test_a_table_that_turns_over_does_not_grow_the_broker_or_the_client(connect, broker, shm):
    client = connect(broker.address, shm=shm)
    replay, batch = client.replay("t", capacity=8000, alpha=0.6), numbered(0, 100, width=250)

    def memory_after(turnovers):
        for _ in range(80 * turnovers):
            replay.insert(batch)
            replay.update_priorities(replay.sample(300).ids, np.ones(300))
        replay.flush()
        return np.array([client.stats()["broker"]["rss_bytes"], psutil.Process().memory_info().rss])

    warm = memory_after(1)
    assert (memory_after(4) - warm < 16 << 20).all()  # of 32 MB inserted, and 96 MB sampled
