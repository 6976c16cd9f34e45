"""Where a sharded table's items go."""

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client.shards.partitioner import Partitioner
from tests.client.shards.helpers import collector, figures
from tests.helpers import in_thread, numbered


def dealt(dealer, counts, live):
    rows = np.zeros(8, int)
    for count in counts:
        runs = dealer.deal(count, live)
        assert [n for _, run in runs for n in range(run.start, run.stop)] == list(range(count))
        for index, run in runs:
            rows[index] += run.stop - run.start
    return rows


@pytest.mark.parametrize("frames", [False, True])
def test_every_lap_gives_each_shard_exactly_its_share(frames):
    rng = np.random.default_rng(0)
    for _ in range(100):
        count, laps = int(rng.integers(2, 9)), int(rng.integers(1, 5))
        capacity = int(rng.integers(count, 10 ** rng.integers(1, 4)))
        shares = [(capacity + count - 1 - index) // count for index in range(count)]
        cuts = np.sort(rng.integers(laps * capacity, size=rng.integers(50)))
        counts = np.diff([0, *cuts, laps * capacity]).tolist()
        assert dealt(Partitioner(shares, frames=frames), counts, range(count))[:count].tolist() == [
            laps * s for s in shares
        ]


def test_a_shard_that_is_down_gets_nothing_and_no_flood_when_it_is_back():
    dealer = Partitioner([100_000] * 3, frames=False)
    assert dealt(dealer, [100] * 100, [0, 2])[:3].tolist() == [5000, 0, 5000]
    assert abs(dealt(dealer, [100] * 30, [0, 1, 2])[:3] - 1000).max() <= 100


def test_writers_start_at_different_shards():
    assert {Partitioner([1000] * 3, frames=False).deal(1, range(3))[0][0] for _ in range(100)} == {0, 1, 2}


def test_a_batch_of_many_laps_takes_few_writes():
    assert len(Partitioner([1, 1, 1], frames=False).deal(1_000_000, range(3))) < 10


@pytest.mark.parametrize("size", [1, 7, 100])
def test_capacity_is_the_total_and_fills_before_anything_is_evicted(client, size):
    replay = client.replay("t", capacity=100)
    for start in range(0, 100, size):
        replay.insert(numbered(start, min(start + size, 100)))
    assert collector(replay)[1].tolist() == list(range(100))
    assert figures(replay, "capacity") == [34, 33, 33]
    replay.insert(numbered(100, 1000))
    assert collector(replay)[1].tolist() == list(range(900, 1000))


def test_one_large_batch_is_spread(client):
    replay = client.replay("t", capacity=1_000_000)
    replay.insert(numbered(0, 3000))
    replay.insert(numbered(0, 0))
    assert len(replay) == 3000
    assert figures(replay, "size") == [1000] * 3


def test_max_bytes_is_the_total(client):
    replay = client.replay("t", max_bytes=600)
    replay.insert(numbered(0, 100))
    assert len(replay) == 30


def test_threads_lose_nothing(client):
    replay = client.replay("t", capacity=400)

    def write(start):
        for n in range(start, start + 100, 5):
            replay.insert(numbered(n, n + 5))
            replay.sample(2)

    for future in [in_thread(write, start) for start in range(0, 400, 100)]:
        future.result()
    assert collector(replay)[1].tolist() == list(range(400))


def test_the_first_insert_fixes_the_fields_on_every_shard(client, join):
    replay, other = client.replay("t", capacity=100_000), join().replay("t")
    assert other.settings["capacity"] == 100_000
    replay.insert(numbered(0, 1))
    assert figures(replay, "fields") == [{"n": "int64 ()", "obs": "float32 (3,)"}] * 3
    with pytest.raises(tb.Invalid, match="obs"):
        other.insert(numbered(0, 1, width=4))
    assert len(replay) == 1


def test_a_bad_batch_leaves_no_part_behind(client):
    replay = client.replay("t", capacity=30, alpha=1)
    with pytest.raises(tb.Invalid, match=r"priorities\[29\]"):
        replay.insert(numbered(0, 30), [1] * 29 + [-1])
    with pytest.raises(tb.Invalid, match="alpha=0"):
        client.replay("uniform", capacity=3).update_priorities([1], [1])
    assert len(replay) == 0


@pytest.mark.parametrize("sizes", [[10], [3, 17]], ids=["alike", "short and long in turn"])
@pytest.mark.parametrize("count", [2, 3])
def test_episodes_fill_the_shards_evenly_whichever_streams_they_come_from(join, addresses, tmp_path, count, sizes):
    client = join(addresses[:count])
    replay = client.replay("t", capacity=660, length=2)
    for size in sizes * (600 // sum(sizes)):
        with replay.stream() as stream:
            stream.extend(np.zeros(size), last=True)
    replay.save(tmp_path / "table")
    (loaded := client.replay("loaded")).load(tmp_path / "table")
    assert (len(replay), len(loaded)) == (600, 600)


def test_environments_that_never_end_are_spread_evenly(client):
    replay = client.replay("t", capacity=900, length=2)
    for stream, envs in [(replay.stream(envs), envs) for envs in (1, 5)]:
        for _ in range(20):
            stream.add(np.zeros(envs))
    replay.flush()
    assert figures(replay, "size") == [40, 40, 40]
