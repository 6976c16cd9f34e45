"""A namespace is held to its quota as the broker is to `max_memory`, and the others notice nothing."""

import contextlib
import itertools

import numpy as np
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tests.helpers import PATIENCE, in_thread, numbered, stats_of, until, until_waiting
from tests.monitor.helpers import diagnosed, scrape, value_of

MB = np.zeros(1_000_000, np.uint8)
QUOTA = r"the quota of namespace 'exp-\d+'"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def team_broker():
    with tb.serve(max_memory="60MB", quotas={"exp-*": "20MB", "*-small": 1_000_000, "big-*": "1GB"}) as broker:
        yield broker


@pytest.fixture
def join(connect, team_broker):
    clients = []

    def join(pattern="exp-{}", **options):
        namespace = pattern.format(next(_numbers))
        clients.append(connect(team_broker.address, **{"namespace": namespace, "shm": False, **options}))
        clients[-1].called = namespace
        return clients[-1]

    yield join
    for client in clients:
        client.reset()
    until(lambda: clients[0].stats()["broker"]["bytes"] == 0)


def held(client):
    return client.stats()["namespaces"][client.called]


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 100, 100), np.uint8)


def test_the_smallest_matching_quota_holds_and_patterns_mind_case(join):
    clients = [join(pattern) for pattern in ("exp-{}", "exp-{}-small", "EXP-{}", "my-exp-{}")]
    for client in clients:
        client.store()["k"] = 1
    assert [held(client)["quota"] for client in clients] == [20_000_000, 1_000_000, None, None]


@pytest.mark.parametrize(
    "write",
    [
        lambda client: len(client.replay("t", capacity=12, like=MB)),
        lambda client: client.store().update({"k": np.zeros(12_000_000, np.uint8)}),
        lambda client: (weights := client.weights("w")).publish(np.zeros(12_000_000, np.uint8)) and weights.flush(),
    ],
    ids=["table", "store", "weights"],
)
def test_what_does_not_fit_is_refused_here_and_taken_next_door(join, write, shm):
    client, twin, free = join(shm=shm), join(shm=shm), join("free-{}", shm=shm)
    len(client.replay("first", capacity=10, like=MB))
    with pytest.raises(tb.LimitExceeded, match=rf"10,000,000 are left of {QUOTA}, which is 20,000,000"):
        write(client)
    assert held(client)["bytes"] == 10_000_000
    write(twin), write(free)
    client.replay("first").delete()
    write(client)


def test_the_brokers_own_limit_is_named_when_it_is_the_tighter(join):
    len(join("free-{}").replay("t", capacity=50, like=MB))
    with pytest.raises(tb.LimitExceeded, match="10,000,000 are left of max_memory 60,000,000"):
        len(join().replay("t", capacity=15, like=MB))
    with pytest.raises(tb.LimitExceeded, match=r"can never fit.*max_memory is 60,000,000"):
        join("big-{}").queue("q", capacity=1).put(np.zeros(61_000_000, np.uint8))


def test_a_queue_slows_its_producers_until_its_own_namespace_frees_memory(join):
    client, other = join(), join("free-{}").queue("q", capacity=100)
    client.store()["ballast"] = np.zeros(15_000_000, np.uint8)
    queue = client.queue("q", capacity=100)
    with pytest.raises(tb.Timeout, match=rf"holds 3 items.*{QUOTA} is 20,000,000"):
        for _ in range(5):
            queue.put(MB, timeout=0)
    put = in_thread(queue.put, MB)
    until_waiting(queue)
    for _ in range(22):
        other.put(MB, timeout=0)
    other.pop()
    assert not put.done()
    del client.store()["ballast"]
    put.result(PATIENCE)
    with pytest.raises(tb.LimitExceeded, match=rf"can never fit.*{QUOTA} is 20,000,000"):
        queue.put(np.zeros(21_000_000, np.uint8))


def test_a_queue_that_waits_for_the_brokers_memory_gets_what_another_namespace_frees(join):
    hog, queue = join("free-{}"), join().queue("q", capacity=100)
    len(hog.replay("t", capacity=55, like=MB))
    puts = in_thread(lambda: [queue.put(MB) for _ in range(5)])
    until_waiting(queue)
    hog.reset()
    assert len(puts.result(PATIENCE)) == 5


def test_a_queue_drops_its_own_oldest(join):
    queue = (client := join("exp-{}-small")).queue("q", capacity=100, on_full="drop_oldest")
    for _ in range(12):
        queue.put(MB[:100_000])
    assert (len(queue), stats_of(queue)["dropped"]["full"]) == (9, 3)
    assert held(client)["bytes"] <= 1_000_000


def test_a_batch_that_cannot_fill_in_its_quota_is_told_so_whatever_others_could_free(join):
    backlog, client = join("free-{}").queue("q", capacity=64), join()
    for _ in range(12):
        backlog.put(MB)
    len(client.replay("t", capacity=15, like=MB))
    queue = client.queue("q", capacity=64)
    in_thread(lambda: [queue.put(MB) for _ in range(8)])
    with queue.batches(8) as batches, pytest.raises(tb.Invalid, match=rf"can never fill.*raise {QUOTA}"):
        next(batches)


@pytest.mark.parametrize("growing", [{"frames": {"obs": 2}}, {"ragged": ["obs"]}], ids=["frames", "ragged"])
def test_a_growing_table_evicts_its_oldest_at_the_quota(join, growing):
    replay = (client := join("exp-{}-small")).replay("t", capacity=1000, **growing)
    for seed in range(30):
        replay.insert({"obs": list(noise(10, seed)) if "ragged" in growing else noise(10, seed)})
        replay.flush()
    assert 50 < len(replay) < 100 and 700_000 < held(client)["bytes"] <= 1_000_000


def test_a_full_namespace_takes_the_next_version_of_its_weights(join):
    weights, model = (client := join()).weights("w"), np.zeros(8_000_000, np.uint8)
    weights.publish(model), weights.flush()
    queue = client.queue("q", capacity=100)
    with contextlib.suppress(tb.Timeout):
        for _ in range(20):
            queue.put(MB, timeout=0)
    assert len(queue) == 3
    client.store()["rest"] = np.zeros(8_900_000, np.uint8)
    assert weights.publish(model, meta=1) == 2
    weights.flush()


def test_the_room_for_weights_takes_no_more_from_others_than_the_quota(join):
    weights = join().weights("w")
    weights.publish(np.zeros(16_000_000, np.uint8)), weights.flush()
    len((other := join("free-{}")).replay("t", capacity=35, like=MB))
    queue = other.queue("q", capacity=100)
    with contextlib.suppress(tb.Timeout):
        for _ in range(20):
            queue.put(MB, timeout=0)
    assert len(queue) == 4


def test_waiting_writes_leave_the_waiting_room_to_others(join):
    client = join("exp-{}-small")
    replay = client.replay("t", capacity=4, samples_per_insert=1, slack=0)
    replay.insert(numbered(0, 2, 40_000)), replay.flush()
    writers = [join(namespace=client.called).replay("t") for _ in range(8)]
    for n, writer in enumerate(writers, 2):
        writer.insert(numbered(n, n + 1, 40_000))
    until_waiting(replay, 8)
    assert 0 < client.stats()["broker"]["waiting_bytes"] <= 1_000_000
    for _ in range(9):
        replay.sample(1)
    until(lambda: stats_of(replay)["inserts"] == 10)


def test_the_total_stands_beside_the_quota_wherever_one_looks(join, team_broker):
    client = join("exp-{}-small")
    client.store("big")["k"] = MB[:950_000]
    finding = diagnosed(client, client.called, "quota_full", "950.6 kB of its quota of 1.0 MB")
    assert finding["namespace"] == client.called and "by store 'big'" in finding["message"]
    samples = scrape(team_broker.http)
    assert value_of(samples, "namespace_bytes", namespace=client.called) == held(client)["bytes"]
    assert value_of(samples, "namespace_quota_bytes", namespace=client.called) == 1_000_000
    assert (
        "950.6 kB of its quota of 1.0 MB"
        in CliRunner().invoke(main, ["stats", "--connect", team_broker.address]).output
    )


@pytest.mark.system
def test_data_that_is_over_a_new_quota_comes_back_whole_and_can_only_shrink(tmp_path, capfd):
    with tb.serve(data_dir=tmp_path) as broker, tb.connect(broker.address, namespace="exp-1") as client:
        client.replay("plain", capacity=3).insert(MB[None])
        client.replay("frames", capacity=1000, frames={"obs": 2}).insert({"obs": noise(300)})
        client.replay("ragged", capacity=1000, ragged=["obs"]).insert({"obs": list(noise(300))})
        client.store().update({"a": MB, "b": MB})
        client.weights("w").publish(MB)
        for _ in range(2):
            client.queue("q", capacity=8).put(MB)
    with (
        tb.serve(data_dir=tmp_path, quotas={"exp-*": "2MB"}) as broker,
        tb.connect(broker.address, namespace="exp-1") as client,
    ):
        assert "more than the quota of namespace 'exp-1'" in capfd.readouterr().err
        assert [len(client.replay(name)) for name in ("plain", "frames", "ragged")] == [1, 300, 300]
        assert (np.concatenate([page.data["obs"] for page in client.replay("frames").scan(100)]) == noise(300)).all()
        before = client.stats()["namespaces"]["exp-1"]["bytes"]
        with pytest.raises(tb.LimitExceeded, match=f"0 are left of {QUOTA}"):
            client.store()["c"] = 1
        with pytest.raises(tb.Timeout, match=QUOTA):
            client.queue("q").put(1, timeout=0)
        client.store()["a"] = MB
        client.weights("w").publish(MB)
        client.replay("plain").insert(MB[None])
        for seed in range(5):
            client.replay("frames").insert({"obs": noise(10, seed + 1)})
            client.replay("ragged").insert({"obs": list(noise(10, seed + 1))})
        client.replay("frames").flush(), client.replay("ragged").flush()
        assert client.stats()["namespaces"]["exp-1"]["bytes"] <= before
        client.reset()
        client.store()["c"] = MB
