"""Ctrl-C: a real signal while a call waits, and a simulated one at every point where Python could deliver it."""

import gc
import itertools
import signal
import sys
import threading

import numpy as np
import pytest

from tensorbroker.client.batcher import Batcher
from tests.helpers import (
    PATIENCE,
    contents,
    in_thread,
    numbered,
    posix_only,
    start_script,
    stats_of,
    until,
    until_waiting,
)

# An interrupt that lands in a finalizer is reported and dropped, by Python's own rule.
pytestmark = [posix_only, pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")]


def interrupt_when_parked(handle, call, count=1):
    def press():
        until_waiting(handle, count)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_thread(press)
            call()
    finally:
        signal.signal(signal.SIGINT, previous)


def interrupt_everywhere(call):
    """Runs `call` again and again, interrupted one function call later each time, and yields after each run."""
    for point in itertools.count():
        events, fired = itertools.count(), []

        def profile(frame, event, argument, point=point, events=events, fired=fired):
            if event in ("call", "c_return") and next(events) == point:
                fired.append(True)
                raise KeyboardInterrupt

        gc.disable()
        try:
            sys.setprofile(profile)
            call()
            sys.setprofile(None)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            gc.enable()
        yield
        if not fired:
            assert point > 10
            return


@pytest.mark.parametrize("settings", [{"min_size": 5}, {"samples_per_insert": 1, "slack": 0}], ids=str)
def test_an_interrupted_sample_is_withdrawn_and_the_handle_goes_on(client, settings):
    replay = client.replay("t", capacity=10, **settings)
    replay.insert(numbered(0, 1))
    if "slack" in settings:
        replay.sample(2)
    interrupt_when_parked(replay, lambda: replay.sample(100))
    until_waiting(replay, 0)
    replay.insert(numbered(1, 5))
    assert len(replay.sample(3).ids) == 3
    assert stats_of(replay)["samples"] < 100


def test_an_interrupted_iterator_goes_on(client):
    replay = client.replay("t", capacity=10)
    batches = replay.batches(2, prefetch=2)
    interrupt_when_parked(replay, lambda: next(batches), 2)
    replay.insert(numbered(3, 4))
    assert next(batches).data["n"].tolist() == [3, 3]


def test_an_interrupted_wait_for_weights_goes_on(client):
    weights, target = client.weights("w"), np.zeros(1)
    subscriber = weights.subscribe()
    interrupt_when_parked(weights, lambda: subscriber.load_into(target, wait=True))
    weights.publish(np.ones(1))
    assert subscriber.load_into(target, wait=True) == 1


@pytest.mark.parametrize(
    ("shm", "width", "frames", "writes"),
    [(True, 3, None, 1), (False, 70_000, None, 2), (True, 70_000, None, 2), (True, 300, {"obs": 1}, 2)],
)
def test_an_insert_interrupted_anywhere_is_applied_whole_or_not_at_all(
    connect, monkeypatch, shm, width, frames, writes
):
    replay = connect(shm=shm).replay("t", capacity=2, frames=frames)
    batch, added, add = numbered(0, 2, width), [], Batcher.add
    if writes > 1:  # A message then has room for one of the two rows.
        monkeypatch.setattr(Batcher, "message_bytes", 6 * width)
        monkeypatch.setattr("tensorbroker.client.replay.description.CHUNK", 6 * width)
    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "add", lambda self, pieces: added.extend(pieces) or add(self, pieces))
        replay.insert(batch)
    assert len(added) == writes
    for _ in interrupt_everywhere(lambda: replay.insert(batch)):
        replay.flush(timeout=PATIENCE)
        assert stats_of(replay)["inserts"] % 2 == 0
    assert contents(replay) == [0, 1]


def test_an_insert_that_follows_an_interrupted_one_is_sent_without_a_flush(connect):
    replay, observer = connect().replay("t", capacity=1), connect().replay("t")
    batch, marks = numbered(0, 1), itertools.count(1)
    replay.insert(batch)
    replay.flush()
    for _ in interrupt_everywhere(lambda: replay.insert(batch)):
        mark = next(marks)
        replay.insert(numbered(mark, mark + 1))
        until(lambda mark=mark: observer.sample(1).data["n"] == mark, timeout=20)
        replay.flush()


@pytest.mark.parametrize("how", ["sample", "batches"])
def test_sampling_interrupted_anywhere_goes_on(client, how):
    replay = client.replay("t", capacity=1)
    replay.insert(numbered(7, 8))
    batches = replay.batches(2, prefetch=1, timeout=PATIENCE)
    take = batches.__next__ if how == "batches" else lambda: replay.sample(2)
    take()
    for _ in interrupt_everywhere(take):
        assert take().data["n"].tolist() == [7, 7]


def test_a_publish_interrupted_anywhere_leaves_whole_weights(client):
    weights, source = client.weights("w"), [np.zeros(2), np.zeros(2)]
    subscriber = weights.subscribe()
    weights.publish(source)
    for _ in interrupt_everywhere(lambda: weights.publish(source)):
        assert np.array_equal(*subscriber.latest().data)
        source[0] += 1
        source[1] += 1


def test_a_load_interrupted_anywhere_is_completed_by_the_next(client):
    weights, target = client.weights("w"), [np.zeros(2), np.zeros(2)]
    subscriber = weights.subscribe()
    version = weights.publish([np.ones(2), np.ones(2)])
    for _ in interrupt_everywhere(lambda: subscriber.load_into(target)):
        subscriber.load_into(target)
        assert (np.array(target) == version).all()
        assert subscriber.version == version
        version = weights.publish([np.full(2, version + 1.0)] * 2)


def test_ctrl_c_ends_a_process_whose_inserts_are_blocked(shared_broker, client, namespace):
    script = """
        import signal, sys, numpy as np, tensorbroker as tb
        signal.signal(signal.SIGINT, signal.default_int_handler)
        replay = tb.connect(sys.argv[1], namespace=sys.argv[2], timeout=None).replay("t")
        while True:
            replay.insert(np.ones(1))
    """
    replay = client.replay("t", capacity=10, samples_per_insert=1, slack=0)
    with start_script(script, shared_broker.address, namespace) as child:
        until_waiting(replay)
        child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate(timeout=PATIENCE)[1]
    until_waiting(replay, 0)


def test_a_pop_that_is_interrupted_while_it_acknowledges_gives_its_item_to_the_next(client, monkeypatch):
    queue = client.queue("q", capacity=4)
    for item in "first", "second":
        queue.put(item)
    channel = client._connector.connection

    def carry(call, wait, carry=channel.carry):
        carry(call, wait=wait)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(channel, "carry", carry)
        queue.pop()
    assert [queue.pop(timeout=0), queue.pop(timeout=0), len(queue)] == ["first", "second", 0]


@pytest.mark.parametrize(("size", "prefetch", "max_wait"), [(1, 0, None), (1, 2, None), (3, 2, 0)])
def test_an_interrupt_anywhere_in_next_loses_no_batch_and_repeats_none(client, size, prefetch, max_wait):
    queue, numbers, seen = client.queue("q", capacity=1000), itertools.count(), []

    def take():
        seen.extend(batches.__next__())  # The builtin `next` would add a point of its own, after the batch has come.

    with queue.batches(size, prefetch=prefetch, max_wait=max_wait, collate="list", timeout=PATIENCE) as batches:
        queue.put(next(numbers))
        for _ in interrupt_everywhere(take):
            queue.put(next(numbers))
        count = next(numbers)
        while len(seen) < count:
            take()
    assert (seen, len(queue)) == (list(range(count)), 0)
