"""With a shard down, the run goes on with the rest."""

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.server.auth import Keyring
from tests.client.shards.helpers import collector, figures, homes
from tests.episodes import all_windows, sliding, steps
from tests.helpers import PATIENCE, Restartable, in_thread, numbered, until
from tests.proxy import REPLIES, REQUESTS, Proxy


@pytest.fixture
def site(vacant_address):
    yield (site := Restartable(vacant_address))
    if site.broker:
        site.broker.close()


@pytest.fixture
def wire(addresses):
    """A link to the last shard."""
    with Proxy(addresses[2]) as proxy:
        yield proxy


def warnings(caplog, words):
    return sum(words in record.getMessage() for record in caplog.records)


def sever(wire, replay):
    wire.stall()
    wire.cut()
    until(lambda: len(replay._connector.cluster.live()) == 2)


def test_the_rest_carry_on_with_one_warning_each_way(join, addresses, wire, caplog):
    client = join([*addresses[:2], wire.address])
    replay = client.replay("t", capacity=300, alpha=1, min_size=30)
    replay.insert(numbered(0, 30))
    ids, _ = collector(replay)
    sever(wire, replay)
    assert len(replay) == 20
    np.testing.assert_allclose(replay.sample(100, timeout=PATIENCE).probabilities, 1 / 20)
    replay.insert(numbered(30, 70))
    replay.flush(timeout=PATIENCE)
    replay.update_priorities(ids, np.ones(30))
    assert set(homes(replay.sample(200).ids)) == {0, 1}
    assert warnings(caplog, f"shard 3 of 3, at {wire.address}, is down") == 1
    wire.resume()
    until(lambda: len(replay) == 70)
    replay.flush()
    assert figures(replay, "updates") == [10, 10, 10]
    assert (warnings(caplog, "is down"), warnings(caplog, "is back")) == (1, 1)


def test_unacknowledged_inserts_wait_for_their_shard_and_land_once(join, addresses, wire):
    replay = join([*addresses[:2], wire.address]).replay("t", capacity=90, like={"n": 0, "obs": np.zeros(3, "f")})
    len(replay)
    wire.stall()
    replay.insert(numbered(0, 30))
    sever(wire, replay)
    with pytest.raises(tb.Timeout):
        replay.flush(timeout=0)
    assert len(replay) == 20
    wire.resume()
    replay.flush()
    assert collector(replay)[1].tolist() == list(range(30))


@pytest.mark.system
@pytest.mark.parametrize("way", ["flush", "close"])
def test_after_the_timeout_only_flush_or_close_raises_and_nothing_went_elsewhere(join, addresses, wire, way):
    client = join([*addresses[:2], wire.address], timeout=2)
    replay = client.replay("t", capacity=900, like={"n": 0, "obs": np.zeros(3, "f")})
    len(replay)
    wire.stall()
    replay.insert(numbered(0, 300))
    sever(wire, replay)
    writer = replay._local()._writer
    until(lambda: len(replay.sample(4).ids) and writer.failure)
    replay.insert(numbered(300, 400))
    with pytest.raises(tb.Unavailable, match=wire.address):
        (replay.flush if way == "flush" else client.close)()
    client.close()
    assert figures(join().replay("t"), "size") == [150, 150, 0]


@pytest.mark.system
def test_a_frozen_shard_holds_up_neither_a_learner_nor_a_writer_for_long(join, addresses, wire):
    replay = join([*addresses[:2], wire.address], shm=False, timeout=None).replay("t", capacity=12)
    replay.insert(numbered(0, 12, 250_000))
    replay.flush()
    wire.stall()
    learning = in_thread(replay.sample, 8)
    for _ in range(4):
        replay.insert(numbered(0, 12, 250_000), timeout=PATIENCE)
    assert set(homes(learning.result(PATIENCE).ids)) <= {0, 1}


def test_the_limiter_and_finish_go_on_without_a_shard(join, addresses, wire, namespace):
    client = join([*addresses[:2], wire.address])
    replay = client.replay("t", capacity=900, min_size=90, samples_per_insert=1, slack=0)
    len(replay)
    sever(wire, replay)
    with pytest.raises(tb.Timeout, match="0 of min_size 90 on 2 of its 3 shards"):
        replay.sample(1, timeout=0)
    learning = in_thread(list, replay.batches(10))
    for n in range(0, 300, 10):
        replay.insert(numbered(n, n + 10), timeout=PATIENCE)
    replay.flush(timeout=PATIENCE)
    client.finish(timeout=PATIENCE)
    assert learning.result(PATIENCE)
    wire.resume()
    last = join(addresses[2])
    until(lambda: last.stats()["namespaces"][namespace]["finished"])


@pytest.mark.system
def test_reset_raises_if_it_misses_a_shard_and_with_none_up_calls_are_unavailable(join, addresses, wire):
    with Proxy(addresses[1]) as other:
        client = join([other.address, wire.address], timeout=2)
        replay = client.replay("t", capacity=8)
        len(replay)
        wire.close()
        with pytest.raises(tb.Unavailable):
            client.reset()
        replay.insert(numbered(0, 4))
        replay.flush()
    until(lambda: not replay._connector.cluster.live())
    with pytest.raises(tb.Timeout, match="none of the 2 shards"):
        replay.sample(1, timeout=0)
    calls = [(replay.sample, 1), (next, replay.batches(1)), (len, replay), (replay.insert, numbered(0, 1))]
    for future in [in_thread(*call) for call in calls]:
        with pytest.raises(tb.Unavailable, match="none of the 2 shards"):
            future.result(PATIENCE)


@pytest.mark.system
@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("durable", [False, True])
def test_a_killed_shard_comes_back_under_a_running_learner(join, addresses, site, tmp_path, position, durable):
    site.options = {"data_dir": tmp_path / "data"} if durable else {}
    site.start()
    listed = [*addresses[:position], site.address, *addresses[position:2]]
    with join(listed) as creator:
        creator.replay("t", capacity=900, alpha=1, samples_per_insert=10).insert(numbered(0, 90))
    client = join(listed)
    replay = client.replay("t")
    ids, _ = collector(replay)
    batches = replay.batches(8, timeout=PATIENCE)

    def run():
        for _ in range(20):
            replay.insert(numbered(100, 103), timeout=PATIENCE)
            samples = [next(batches) for _ in range(3)]
        return set(homes(np.concatenate([sample.ids for sample in samples])))

    next(batches)
    site.kill()
    until(lambda: len(replay) == 60)
    assert position not in run()
    site.start()
    until(lambda: position in run())
    replay.update_priorities(ids, np.ones(90))
    replay.flush()
    assert figures(replay, "updates")[position] == 30 * durable
    batches.close()
    client.close()
    with pytest.raises(tb.Invalid, match="same order"):
        len(join(site.address).replay("t"))


@pytest.mark.system
def test_a_first_shard_that_starts_late_or_empty_is_given_the_table(join, addresses, site):
    listed = [site.address, *addresses[:2]]
    with join(listed) as creator:
        creator.replay("t", capacity=90).insert(numbered(0, 20))
    early = join(listed)
    replay = early.replay("t")
    assert len(replay) == 20
    site.start()
    until(lambda: figures(replay, "capacity") == [30] * 3)
    early.close()
    site.kill()
    site.start()
    replay = join(listed).replay("t")
    replay.insert(numbered(20, 50))
    assert collector(replay)[1].tolist() == list(range(50))
    assert figures(replay, "size") == [10, 20, 20]


@pytest.mark.system
def test_cuts_in_the_middle_of_inserts_and_draws_lose_and_repeat_nothing(join, addresses, wire):
    client = join([*addresses[:2], wire.address], shm=False)
    replay, rng = client.replay("t", capacity=9000, alpha=1), np.random.default_rng(0)
    batches = replay.batches(64, timeout=PATIENCE)
    for cut in range(15):
        until(lambda: len(replay._connector.cluster.live()) == 3)
        wire.cut_after(int(rng.integers(6000)), [REQUESTS, REPLIES][cut % 2])
        for n in range(200 * cut, 200 * cut + 200, 20):
            replay.insert(numbered(n, n + 20))
            sample = next(batches)
            assert len(sample.ids) == 64
            assert (sample.data["obs"] == sample.data["n"][:, None]).all()
            replay.update_priorities(sample.ids, np.ones(64))
    wire.cut_after(None)
    replay.flush()
    until(lambda: len(replay) == 3000)
    assert wire.connections > 5
    assert collector(replay)[1].tolist() == list(range(3000))


@pytest.mark.system
def test_shards_with_keys_lose_nothing_when_one_restarts_behind_a_relay(site, tmp_path):
    keyring = Keyring(tmp_path / "keys")
    key, site.options = keyring.create(), {"keys": keyring.path, "data_dir": tmp_path / "data"}
    site.start()
    with (
        tb.serve(upstream=site.address, upstream_key=key, keys=keyring.path) as relay,
        tb.serve(keys=keyring.path) as second,
        tb.connect([relay.address, second.address], key=key) as client,
    ):
        replay = client.replay("t", capacity=400)
        replay.insert(numbered(0, 100))
        until(lambda: all(figures(replay, "size")))
        replay.insert(numbered(100, 150))
        site.kill()
        replay.insert(numbered(150, 200))
        site.start()
        replay.flush()
        until(lambda: len(replay) == 200)
        assert collector(replay)[1].tolist() == list(range(200))


def test_an_episode_leaves_its_shard_only_at_its_end_or_when_that_is_down(join, addresses, wire):
    replay = join([*addresses[:2], wire.address]).replay("t", capacity=300, length=2)
    stream = replay.stream(3)

    def add(start, **options):
        stream.extend(steps(np.arange(start, start + 2)[:, None] + [0, 100, 200]), **options)
        replay.flush(timeout=PATIENCE)

    add(0)
    assert figures(replay, "size") == [2, 2, 2]
    sever(wire, replay)
    add(2)
    wire.resume()
    until(lambda: len(replay) == 12)
    add(4, last=True)
    assert sorted(figures(replay, "size")) == [2, 6, 10]
    missing = set().union(*(sliding(start, start + 6, 2) for start in (0, 100, 200))) - all_windows(replay)
    assert [first % 100 for first, _ in missing] == [1]
    add(6)
    assert sorted(figures(replay, "size")) == [4, 8, 12]
