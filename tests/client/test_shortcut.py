"""A caller that waits uses the socket itself. Nothing there may lose a call, repeat one or block others."""

import errno
import signal
import threading
from unittest import mock

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.client import io_thread, lender, shortcut
from tensorbroker.net import transport
from tests.client.test_interrupts import interrupt_everywhere
from tests.helpers import PATIENCE, in_thread, numbered, posix_only, until, until_waiting
from tests.proxy import REPLIES, REQUESTS

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def _steady_loans(monkeypatch):
    """Once a loan has begun, only work ends it, and the next may begin at once."""
    monkeypatch.setattr(lender, "_TERM", 10 * PATIENCE)
    monkeypatch.setattr(lender, "_CONTENDED", 0)


def io_of(client):
    return client._connector.connection._io


def borrow_socket(client):
    def is_lent():
        len(client.store())
        return io_of(client)._lender.shortcut

    return until(is_lent)


def test_calls_in_a_row_leave_the_io_thread_asleep(connect, shm):
    client, large = connect(shm=shm), np.arange(1 << 16)
    store, queue = client.store(), client.queue("q", capacity=2)
    queue.put(0)

    def all_go_the_short_way():  # A reply that is late on a busy machine is left to the thread.
        loan = borrow_socket(client)
        store["k"] = large
        assert (store["k"] == large).all()
        queue.put(1)
        assert queue.pop() in (0, 1)
        with pytest.raises(KeyError):
            del store["absent"]
        return io_of(client)._lender.shortcut is loan and not loan.torn

    until(all_go_the_short_way)


def test_a_parked_call_is_handed_over_and_keeps_nobody_from_the_socket(client):
    queue = client.queue("q", capacity=1)
    queue.put(0)
    queue.pop()
    borrow_socket(client)
    popped = in_thread(queue.pop)
    until_waiting(queue)
    queue.put("late")
    assert popped.result(PATIENCE) == "late"


def test_a_call_goes_after_the_background_writes_before_it(client):
    replay = client.replay("t", capacity=100)
    for count in range(1, 20):
        borrow_socket(client)
        replay.insert(numbered(0, 1))
        assert client._connector.connection.call({"op": "replay.len", "name": "t"}).result["len"] == count


def test_a_removal_that_comes_before_a_reply_is_not_missed(client, connect):
    queue = client.queue("q", capacity=1)
    queue.put(0)
    state = queue._local()
    borrow_socket(client)
    connect().reset()
    len(client.store())
    assert state.settings is None


def test_a_broken_connection_applies_each_write_once(connect, proxy):
    client = connect(proxy.address, shm=False)
    for step in range(1, 6):
        borrow_socket(client)
        proxy.cut_after(5 * step, REPLIES if step % 2 else REQUESTS)
        assert client.store().add("n", 1) == step


def test_many_threads_each_get_their_own_replies(client):
    store, queue = client.store(), client.queue("q", capacity=8)

    def work(thread):
        popped = []
        for step in range(1, 60):
            assert store.add(f"key {thread}", thread) == step * thread
            queue.put((thread, step))
            popped.append(queue.pop(timeout=PATIENCE))
        return popped

    borrow_socket(client)
    futures = [in_thread(work, thread) for thread in range(1, 7)]
    popped = [item for future in futures for item in future.result(PATIENCE)]
    assert sorted(popped) == [(thread, step) for thread in range(1, 7) for step in range(1, 60)]
    assert len(queue) == 0


@posix_only
@pytest.mark.parametrize("size", [1, 1000], ids=["one frame", "two frames"])
def test_a_write_interrupted_anywhere_is_whole_or_absent_and_the_next_call_works(connect, size):
    client = connect(shm=False)
    store, value = client.store(), np.zeros(size)
    store["k"] = store["k2"] = value
    borrow_socket(client)

    def write():
        value[:] += 1
        store["k"] = value

    before = 0
    for _ in interrupt_everywhere(write):
        (stored,) = set(store["k"].tolist())
        assert stored in (before, value[0])
        before = stored
        borrow_socket(client)
    assert before == value[0]


@posix_only
@pytest.mark.system
def test_a_pop_interrupted_anywhere_loses_no_item_and_repeats_none(connect, shm):
    client, seen = connect(shm=shm), []
    queue = client.queue("q", capacity=2000)
    for number in range(1000):
        queue.put(number, wait=False)
    queue.flush()

    def pop():
        seen.append(queue.pop(timeout=PATIENCE))

    for _ in interrupt_everywhere(pop):
        borrow_socket(client)
    while len(queue):
        pop()
    assert sorted(seen) == list(range(1000))


@posix_only
@pytest.mark.parametrize("closes", [False, True])
def test_a_signal_handler_may_use_the_client_in_the_middle_of_a_call(client, connect, monkeypatch, closes):
    store, wait, handled = client.store(), transport.wait_for_message, []
    monkeypatch.setattr(shortcut, "_LOOKS", 5)

    def handler(*_):
        handled.append(store.add("by the handler", 1))
        if closes:
            client.close()

    def signalled(socket):
        if not handled and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGUSR1)
        return wait(socket)

    borrow_socket(client)
    monkeypatch.setattr(transport, "wait_for_message", signalled)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        assert store.add("by the caller", 1) == 1
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert handled == [1]
    assert dict(connect().store()) == {"by the handler": 1, "by the caller": 1}
    if closes:
        with pytest.raises(tb.Error, match="closed"):
            len(store)
    else:
        assert len(store) == 2
        assert not io_of(client)._lender._stuck


def test_another_thread_that_closes_an_iterator_does_not_take_the_socket_from_its_consumer(client, monkeypatch):
    queue, wait, still_held = client.queue("q", capacity=1), transport.wait_for_message, []
    batches = queue.batches(1, prefetch=0, timeout=PATIENCE)
    queue.put(0)
    next(batches)

    def closed_meanwhile(socket):
        if not still_held:
            in_thread(batches._prefetcher.close).result(PATIENCE)
            still_held.append(not loan.try_close())
        return wait(socket)

    loan = borrow_socket(client)
    monkeypatch.setattr(transport, "wait_for_message", closed_meanwhile)
    assert next(batches, "ended") == "ended"
    assert still_held == [True]


@pytest.mark.parametrize("error", [tb.Finished("stop"), TimeoutError(errno.ETIMEDOUT, "alarm")], ids=repr)
def test_what_a_signal_handler_raises_in_a_wait_reaches_the_caller(client, monkeypatch, error):
    borrow_socket(client)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(transport, "wait_for_message", mock.Mock(side_effect=error))
        len(client.store())
    assert len(client.store()) == 0


def test_a_client_that_closes_after_an_interrupt_still_says_goodbye(connect, monkeypatch):
    client = connect()
    borrow_socket(client)
    io, told = io_of(client), []
    monkeypatch.setattr(io_thread, "GRACE", PATIENCE)
    monkeypatch.setattr(io.session, "tell", lambda header, tell=io.session.tell: (told.append(header), tell(header)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transport, "wait_for_message", mock.Mock(side_effect=KeyboardInterrupt))
        len(client.store())
    client.close()
    assert told[-1:] == [{"op": "bye"}]


def test_a_consumer_with_little_time_does_not_wait_on_the_socket(client, monkeypatch):
    queue = client.queue("q", capacity=1)
    assert len(queue) == 0
    batches = queue.batches(1, prefetch=0, timeout=0.001)
    borrow_socket(client)
    monkeypatch.setattr(transport, "wait_for_message", wait := mock.Mock(return_value=None))
    with pytest.raises(tb.Timeout):
        next(batches)
    wait.assert_not_called()


def test_an_idle_client_takes_its_socket_back_and_sleeps(client, monkeypatch):
    monkeypatch.setattr(lender, "_TERM", 0.01)
    for _ in range(20):
        len(client.store())
    owner = io_of(client)._lender
    until(lambda: owner.shortcut is None and not owner.wanted and owner.due == float("inf"))
