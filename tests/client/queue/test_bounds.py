"""What a queue does when it is full: in items, in bytes, or of the broker's memory."""

import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, client_on_each_transport, in_thread, stats_of, until_waiting
from tests.shm.helpers import CHUNKED, LARGE, block, drain, mark_of

MEMORY = 12 << 20


client = client_on_each_transport


@pytest.fixture(scope="module")
def small_broker():
    with tb.serve(max_memory=MEMORY) as broker:
        yield broker


@pytest.fixture
def cramped(connect, small_broker, shm):
    client = connect(small_broker.address, shm=shm)
    yield client
    client.reset()


def marks(queue):
    return [mark_of(item) for item in drain(queue)]


@pytest.mark.parametrize("size", [64, LARGE, CHUNKED])
@pytest.mark.parametrize("limit", ["capacity", "max_bytes"])
def test_a_full_queue_blocks_its_producer_until_an_item_is_acknowledged(client, limit, size):
    queue = client.queue("q", **{limit: 2 if limit == "capacity" else 2 * size})
    queue.put(block(0, size))
    queue.put(block(1, size))
    put = in_thread(queue.put, block(2, size))
    until_waiting(queue)
    with queue.get():
        assert (stats_of(queue)["waiting"], put.done()) == (1, False)
    put.result(PATIENCE)
    assert marks(queue) == [1, 2]


@pytest.mark.parametrize("size", [64, LARGE, CHUNKED])
def test_a_put_that_times_out_says_why_and_is_never_applied(client, size):
    queue = client.queue("q", capacity=1)
    queue.put(block(0))
    with pytest.raises(tb.Timeout, match=r"'q' is full.*capacity is 1"):
        queue.put(block(1, size), timeout=0.01)
    assert marks(queue) == [0]
    queue.put(block(2, size), timeout=0)
    assert marks(queue) == [2]


def test_small_items_do_not_overtake_a_large_one_that_waits(client, connect, shm):
    queue = client.queue("q", max_bytes=LARGE)
    queue.put(block(0, 64))
    puts = []
    for mark, size in (1, LARGE), (2, 64):
        puts.append(in_thread(connect(shm=shm).queue("q").put, block(mark, size)))
        until_waiting(queue, mark)
    assert [mark_of(queue.pop()) for _ in range(3)] == [0, 1, 2]
    assert [put.result(PATIENCE) for put in puts] == [None, None]


def test_a_blocked_put_holds_up_nothing_else_of_its_client(client):
    queue = client.queue("q", capacity=1)
    queue.put(0)
    put = in_thread(queue.put, block(1, CHUNKED))
    until_waiting(queue)
    client.queue("other", capacity=1).put(block(2))
    assert client.weights("w").publish(block(3)) == 1
    assert queue.pop() == 0
    put.result(PATIENCE)


def test_more_blocked_data_than_the_broker_holds_on_to_still_arrives_whole(client, connect, shm):
    queue, size = client.queue("q", capacity=1), 4 << 20
    queue.put(block(0, size))
    producer = connect(shm=shm).queue("q")
    puts = [in_thread(producer.put, block(mark, size)) for mark in range(1, 20)]
    assert sorted(mark_of(queue.pop()) for _ in range(20)) == list(range(20))
    assert [put.result(PATIENCE) for put in puts] == [None] * 19


@pytest.mark.parametrize("size", [1024, LARGE, CHUNKED])
@pytest.mark.parametrize("on_full", ["block", "drop_oldest"])
def test_an_item_larger_than_max_bytes_is_refused_at_once(client, on_full, size):
    queue = client.queue("q", capacity=1, max_bytes=size - 1, on_full=on_full)
    queue.put(block(0, 64))
    with pytest.raises(tb.LimitExceeded, match=rf"{size:,} bytes.*max_bytes is {size - 1:,}"):
        queue.put(block(1, size))
    assert marks(queue) == [0]


def test_max_bytes_bounds_items_made_of_plain_numbers_too(client):
    queue = client.queue("q", max_bytes=1000)
    with pytest.raises(tb.LimitExceeded, match="max_bytes"):
        queue.put([0.5] * 10_000)


@pytest.mark.parametrize("size", [MEMORY + 4, MEMORY])
def test_an_item_that_the_brokers_memory_can_never_hold_is_refused_at_once(cramped, size):
    with pytest.raises(tb.LimitExceeded, match="max_memory"):
        cramped.queue("q", capacity=4).put(block(0, size), timeout=0)


def test_a_full_broker_slows_a_producer_until_memory_is_freed_elsewhere(cramped):
    queue, store = cramped.queue("q", capacity=100), cramped.store()
    store["hog"] = block(0, 9 << 20)
    put = in_thread(queue.put, block(1, CHUNKED))
    until_waiting(queue)
    del store["hog"]
    put.result(PATIENCE)
    assert marks(queue) == [1]


def test_a_backlog_leaves_memory_for_weights(cramped):
    queue = cramped.queue("q", capacity=1000)
    with pytest.raises(tb.Timeout, match="max_memory"):
        for mark in range(MEMORY // LARGE):
            queue.put(block(mark), timeout=0)
    assert cramped.weights("w").publish(block(0)) == 1


@pytest.mark.parametrize("size", [64, LARGE, CHUNKED])
@pytest.mark.parametrize("limit", ["capacity", "max_bytes"])
def test_drop_oldest_keeps_the_newest_and_counts_the_rest(client, limit, size):
    queue = client.queue("q", on_full="drop_oldest", **{limit: 2 if limit == "capacity" else 2 * size})
    for mark in range(5):
        queue.put(block(mark, size))
    assert marks(queue) == [3, 4]
    assert stats_of(queue)["dropped"] == {"full": 3, "stale": 0, "max_deliveries": 0}


def test_drop_oldest_drops_as_many_items_as_a_large_one_needs(client):
    queue = client.queue("q", max_bytes=4 * LARGE, on_full="drop_oldest")
    for mark in range(4):
        queue.put(block(mark))
    queue.put(block(4, 3 * LARGE))
    assert marks(queue) == [3, 4]


def test_drop_oldest_spares_a_leased_item(client):
    queue = client.queue("q", capacity=2, on_full="drop_oldest")
    queue.put(block(0))
    with pytest.raises(KeyError), queue.get():
        for mark in range(1, 4):
            queue.put(block(mark))
        raise KeyError
    assert marks(queue) == [0, 3]


def test_drop_oldest_drops_the_new_item_when_all_the_rest_are_leased(client):
    queue = client.queue("q", capacity=1, on_full="drop_oldest")
    queue.put(block(0))
    with queue.get():
        queue.put(block(1))
    assert (len(queue), stats_of(queue)["dropped"]["full"]) == (0, 1)


def test_drop_oldest_sacrifices_nothing_for_an_item_that_it_must_drop_anyway(client):
    queue = client.queue("q", max_bytes=4 * LARGE, on_full="drop_oldest")
    queue.put(block(0, 3 * LARGE))
    queue.put(block(1))
    with queue.get():
        queue.put(block(2, 2 * LARGE))
    assert marks(queue) == [1]


def test_drop_oldest_makes_room_within_the_brokers_memory(cramped):
    queue = cramped.queue("q", capacity=100, on_full="drop_oldest")
    for mark in range(5):
        queue.put(block(mark, CHUNKED))
    assert marks(queue) == [3, 4]


def test_drop_oldest_neither_waits_nor_raises_when_a_lease_holds_the_brokers_memory(cramped):
    queue = cramped.queue("q", capacity=100, on_full="drop_oldest")
    queue.put(block(0, 8 << 20))
    with queue.get():
        queue.put(block(1, 8 << 20))
    assert (len(queue), stats_of(queue)["dropped"]["full"]) == (0, 1)


def test_a_dropped_large_item_does_not_condemn_batches_of_small_ones(client):
    queue = client.queue("q", max_bytes=10_000, on_full="drop_oldest")
    queue.put(bytes(9950))
    queue.put(bytes(300))
    with queue.batches(4, collate="list", timeout=0) as batches, pytest.raises(tb.Timeout, match="1 of the 4"):
        next(batches)


def test_reserve_refuses_an_item_that_cannot_fit_before_it_is_filled(client):
    with pytest.raises(tb.LimitExceeded, match="max_bytes"), client.queue("q", max_bytes=1000).reserve(block(0)):
        pytest.fail("the block ran")
