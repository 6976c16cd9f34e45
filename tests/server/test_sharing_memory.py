"""What namespaces that share one broker's memory and its limit on resources can do to each other."""

import contextlib

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, in_thread, stats_of, until, until_waiting

MB = np.zeros(1_000_000, np.uint8)


@pytest.fixture(scope="module")
def small_broker():
    with tb.serve(max_memory="36MB", limits={"resources": 3}) as broker:
        yield broker


@pytest.fixture
def clients(connect, small_broker):
    clients = [connect(small_broker.address, namespace=name, shm=False) for name in "abc"]
    yield clients
    for client in clients:
        client.reset()


def fill(write):
    with contextlib.suppress(tb.Timeout, tb.LimitExceeded):
        for n in range(100):
            write(n)


@pytest.mark.parametrize("filler", ["queue", "store"])
def test_a_full_broker_takes_the_next_version_of_all_its_weights(clients, filler):
    learners, model = [client.weights("w") for client in clients[:2]], np.zeros(8_000_000, np.uint8)
    for weights in learners:
        weights.publish(model, meta=1)
        weights.flush()
    if filler == "queue":
        queue = clients[2].queue("q", capacity=100)
        fill(lambda n: queue.put(MB, timeout=0))
        assert len(queue) == 3
    else:
        for size in 1_000_000, 10_000, 100:
            fill(lambda n, size=size: clients[2].store().update({f"{size} {n}": MB[:size]}))
    assert [weights.publish(model, meta=1 << 40) for weights in learners] == [2, 2]
    assert [weights.subscribe().latest().meta for weights in learners] == [1 << 40] * 2


@pytest.mark.parametrize("on_full", ["block", "drop_oldest"])
def test_consumers_whose_batches_hold_each_others_memory_are_told(clients, on_full):
    queues = [client.queue("q", capacity=64, on_full=on_full) for client in clients]
    puts = []
    batches = [in_thread(next, queue.batches(16, prefetch=0)) for queue in queues]
    for queue in queues:
        until_waiting(queue)
        for _ in range(11):
            queue.put(MB)
    for queue in queues:
        if on_full == "block":
            puts += [in_thread(queue.put, MB) for _ in range(2)]
        else:
            queue.put(MB)
            queue.put(MB)
    for batch in batches:
        with pytest.raises(tb.Invalid, match=r"batch of 16 can never fill.*other queues"):
            batch.result(PATIENCE)
    for queue in queues:
        queue.delete()
    for put in puts:
        put.exception(PATIENCE)


def test_consumers_wait_for_memory_that_another_queue_may_yet_free(clients):
    *queues, backlog = [client.queue("q", capacity=64) for client in clients]
    for queue, count in zip([*queues, backlog], [8, 8, 18], strict=True):
        for _ in range(count):
            queue.put(MB)
    batches = [in_thread(next, queue.batches(9, prefetch=0)) for queue in queues]
    for queue in queues:
        in_thread(queue.put, MB)
        until_waiting(queue, 2)
    backlog.delete()
    assert [len(batch.result(PATIENCE)) for batch in batches] == [9, 9]


READS = {
    "a key": lambda client: "k" in client.store(),
    "a store's length": lambda client: len(client.store()),
    "a store's items": lambda client: dict(client.store().items()),
    "a removal": lambda client: client.store().pop("k", None) or client.store().clear(),
    "a wait": lambda client: client.store().wait("k", timeout=0.01),
    "weights": lambda client: client.weights("w").subscribe().load_into(np.zeros(1)),
    "a wait for weights": lambda client: client.weights("w").subscribe().latest(timeout=0.01),
    "a queue": lambda client: client.queue("q").pop(timeout=0.01),
    "a table": lambda client: client.replay("t").sample(1, timeout=0),
}


@pytest.mark.parametrize("read", READS)
def test_reading_an_absent_name_leaves_nothing_behind_and_works_at_the_limit(clients, read):
    for name in "xyz":
        clients[0].store(name)["k"] = 1
    with contextlib.suppress(tb.Timeout):
        READS[read](clients[1])
    stats = clients[1].stats()
    assert (list(stats["namespaces"]), stats["broker"]["resources"]) == (["a"], 3)


def test_a_wait_that_ends_with_its_client_leaves_nothing_behind(clients, connect, small_broker):
    leaver = connect(small_broker.address, namespace="leaver")
    in_thread(leaver.queue("q").pop)
    in_thread(leaver.store().wait, "k")
    until_waiting(leaver.store())
    leaver.close()
    assert clients[0].stats()["namespaces"] == {}


def test_a_batch_that_is_waited_for_may_use_the_room_that_is_kept_for_weights(clients):
    weights, queue = clients[0].weights("w"), clients[1].queue("q", capacity=64)
    weights.publish(np.zeros(12_000_000, np.uint8))
    weights.flush()
    producer = in_thread(lambda: [queue.put(MB) for _ in range(16)])
    until(lambda: len(queue) == 11 and stats_of(queue)["waiting"])
    with queue.batches(16, prefetch=0) as batches:
        assert len(next(batches)) == len(producer.result(PATIENCE))
        assert weights.publish(np.zeros(12_000_000, np.uint8)) == 2
        weights.flush()


def test_a_lone_consumer_whose_batch_has_no_room_beside_a_table_is_told(clients):
    len(clients[0].replay("t", capacity=25, like=MB))
    queue = clients[1].queue("q", capacity=64)
    in_thread(lambda: [queue.put(MB) for _ in range(16)])
    with queue.batches(16) as batches, pytest.raises(tb.Invalid, match=r"batch of 16 can never fill.*tables"):
        next(batches)
