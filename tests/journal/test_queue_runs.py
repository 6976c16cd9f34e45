"""Background puts and `queue.finish()` across restarts of a real broker."""

import pytest

import tensorbroker as tb
from tests.client.queue.helpers import MID_SIZED, SIZE, item, put_run, take, take_all, until_holding
from tests.helpers import PATIENCE, in_thread, stats_of

pytestmark = pytest.mark.system


@pytest.mark.parametrize("how", ["kill", "stop"])
@pytest.mark.parametrize("size", [SIZE, MID_SIZED])
def test_a_run_that_was_admitted_in_part_goes_on_from_there_after_each_restart(site, client, connect, how, size):
    queue, consumer, taken = client.queue("q", max_bytes=3 * size), connect(site.address).queue("q"), []
    put_run(queue, range(5), size)
    put_run(queue, range(5, 10), size)
    for _ in range(3):
        taken += take(consumer, 2)
        len(consumer)  # Its reply waits until the acknowledgements are on disk.
        until_holding(consumer, 3)
        site.restart(how)
    assert taken + take(consumer, 4) == list(range(10))
    queue.flush(timeout=PATIENCE)
    assert len(consumer) == 0


@pytest.mark.parametrize("size", [SIZE, MID_SIZED])
def test_a_busy_producer_s_puts_are_applied_once_and_in_order_across_kills(site, connect, shm, size):
    site.start()
    queue = connect(site.address, shm=shm).queue("q", capacity=400)
    for n in range(400):
        queue.put(item(n, size), wait=False)
        if n % 150 == 100:
            site.restart()
    in_thread(queue.flush).result(PATIENCE)
    assert take_all(queue) == list(range(400))


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_finished_queue_stays_so_until_it_is_deleted(site, client, how):
    queue = client.queue("q", capacity=100)
    put_run(queue, range(5))
    queue.finish()
    for _ in range(2):
        site.restart(how)
        with pytest.raises(tb.Finished):
            queue.put(item(-1))
    assert take_all(queue) == list(range(5))
    queue.delete()
    queue.put(item(5))
    site.restart(how)
    assert (take_all(queue), stats_of(queue)["finished"]) == ([5], False)
