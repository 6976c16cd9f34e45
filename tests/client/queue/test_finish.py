"""`queue.finish()` ends one queue."""

import pytest

import tensorbroker as tb
from tests.client.queue.helpers import SIZE, item, numbers_in, put_run, take, take_all, until_holding
from tests.helpers import PATIENCE, in_thread, stats_of, until_waiting


def test_it_flushes_first_and_consumers_drain_the_queue(connect):
    queue, other = connect().queue("q", max_bytes=4 * SIZE), connect().queue("other", capacity=1)
    put_run(queue, range(10))
    finished = in_thread(queue.finish)
    batches = connect().queue("q").batches(4, timeout=PATIENCE)
    assert list(map(numbers_in, batches)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    finished.result(PATIENCE)
    with pytest.raises(tb.Finished, match="'q' is finished"):
        queue.pop()
    other.put(item(1))
    assert take_all(other) == [1]


def test_every_consumer_that_waits_is_told(connect):
    queue = connect().queue("q", capacity=4)
    options = {}, {}, {"max_wait": 0}, {"max_wait": 0}
    consumers = [in_thread(list, queue.batches(2, **each)) for each in options]
    popped = in_thread(queue.pop)
    until_waiting(queue, 9)
    queue.finish()
    assert [consumer.result(PATIENCE) for consumer in consumers] == [[]] * 4
    assert isinstance(popped.exception(PATIENCE), tb.Finished)


def test_the_pending_puts_of_others_raise_and_what_was_admitted_stays(connect):
    queue, background, waiting = (connect().queue("q", max_bytes=3 * SIZE) for _ in range(3))
    put_run(background, range(8))
    until_holding(queue, 3)
    put = in_thread(waiting.put, item(-1))
    until_waiting(queue, 2)
    queue.finish()
    assert isinstance(put.exception(PATIENCE), tb.Finished)
    with pytest.raises(tb.Finished):
        background.flush()
    assert take_all(queue) == [0, 1, 2]


def test_a_finish_that_cannot_flush_in_time_ends_nothing(client):
    queue = client.queue("q", max_bytes=SIZE)
    put_run(queue, range(3))
    with pytest.raises(tb.Timeout):
        queue.finish(timeout=0)
    assert (take(queue, 3), stats_of(queue)["finished"]) == ([0, 1, 2], False)


def test_an_item_that_fails_after_the_finish_comes_again(client):
    queue = client.queue("q", capacity=4)
    queue.put(item(0))
    with pytest.raises(KeyError), queue.get():
        queue.finish()
        raise KeyError
    assert take_all(queue) == [0]


@pytest.mark.parametrize("how", ["reset", "delete"])
def test_it_lasts_until_the_queue_is_removed(client, connect, how):
    queue = client.queue("q", capacity=4)
    queue.finish()
    queue.finish()
    with pytest.raises(tb.Finished):
        connect().queue("q", capacity=4).put(item(0))
    queue.put(item(0), wait=False)
    client.reset() if how == "reset" else queue.delete()
    queue.put(item(1), wait=False)
    assert take_all(queue) == [1]
