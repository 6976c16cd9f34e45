"""A client keeps its background requests within `parked_requests` by itself."""

import pytest

import tensorbroker as tb
from tests.helpers import Restartable, numbered, stats_of, until

LIMIT = 128
MANY = 300


@pytest.fixture(scope="module")
def tight_broker():
    with tb.serve(limits={"parked_requests": LIMIT}) as broker:
        yield broker


@pytest.fixture
def client(connect, tight_broker):
    return connect(tight_broker.address)


def test_inserts_into_many_tables_all_arrive_and_before_a_later_call(client, connect, tight_broker, namespace):
    tables = [client.replay(str(n), capacity=10) for n in range(MANY)]
    for n in range(3):
        for table in tables:
            table.insert(numbered(n, n + 1))
    client.store()["done"] = True
    held = connect(tight_broker.address).stats()["namespaces"][namespace]["replay"]
    assert [figures["size"] for figures in held.values()] == [3] * MANY


def test_many_iterators_prefetch_from_empty_queues_and_any_of_them_is_served(client):
    queues = [client.queue(str(n), capacity=10) for n in range(100)]
    iterators = [queue.batches(1, prefetch=4, collate="list") for queue in queues]
    for item in range(2):
        for queue, iterator in zip(reversed(queues), reversed(iterators), strict=True):
            queue.put(item)
            assert next(iterator) == [item]
    del iterators[:], iterator  # Each acknowledges its batch in the background.
    until(lambda: not any(map(len, queues)))


def test_writes_that_are_parked_hold_up_neither_calls_nor_other_tables_writes(client, connect, tight_broker):
    limited = [client.replay(str(n), capacity=10, samples_per_insert=1, slack=0) for n in range(LIMIT // 2)]
    for table in limited:
        table.insert(numbered(0, 2))
        table.flush()
    for table in limited:
        table.insert(numbered(2, 3))
    free = client.replay("free", capacity=10)
    free.insert(numbered(0, 1))
    watched = connect(tight_broker.address).replay("free")
    until(lambda: stats_of(watched).get("size"))  # Nobody waits for this one.
    client.store()["k"] = 1
    for table in reversed(limited):
        table.sample(2)
        table.flush()
    assert [stats_of(table)["inserts"] for table in (free, limited[0], limited[-1])] == [1, 3, 3]


@pytest.mark.system
def test_every_queue_is_created_again_after_a_restart(connect, vacant_address):
    site = Restartable(vacant_address, limits={"parked_requests": LIMIT})
    client = connect(vacant_address)
    queues = [client.queue(str(n), capacity=1) for n in range(MANY)]
    for _ in range(2):
        site.start()
        try:
            until(lambda: client.stats()["broker"]["resources"] == len(queues))
        finally:
            site.kill()
