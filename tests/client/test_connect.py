"""`tb.connect`: its arguments, an unreachable broker, and `close`."""

import gc
import pickle
import threading

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tensorbroker.client.lifecycle import Connector
from tests.helpers import contents, in_child, numbered, posix_only, until


def listed(client, name):
    return [peer for peer in client.stats()["clients"] if peer["name"] == name]


def test_the_scheme_of_an_address_is_optional(connect, shared_broker):
    assert connect(shared_broker.address.removeprefix("tcp://")).stats()["broker"]["pid"] == shared_broker.pid


def test_the_environment_gives_the_address_and_the_namespace(shared_broker, connect, namespace, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_ADDRESS", shared_broker.address)
    monkeypatch.setenv("TENSORBROKER_NAMESPACE", namespace)
    with tb.connect() as client:
        client.weights("w").publish("found")
    assert connect().weights("w").subscribe().latest().data == "found"


def test_arguments_come_before_the_environment_and_that_before_the_defaults(monkeypatch):
    monkeypatch.setattr(Connector, "connection", None)  # so that nothing is dialled
    assert "tcp://127.0.0.1:5555 namespace 'default'" in repr(tb.connect())
    monkeypatch.setenv("TENSORBROKER_ADDRESS", "127.0.0.1:1")
    monkeypatch.setenv("TENSORBROKER_NAMESPACE", "environment")
    assert "tcp://127.0.0.1:2 namespace 'given'" in repr(tb.connect("127.0.0.1:2", namespace="given"))


@pytest.mark.parametrize("options", [{"namespace": ""}, {"name": 3}, {"timeout": -1}], ids=str)
def test_bad_arguments_are_refused_by_name(connect, options):
    with pytest.raises(tb.Invalid, match=next(iter(options))):
        connect(**options)


def test_a_refused_hello_is_raised_with_its_reason(connect):
    with pytest.raises(tb.LimitExceeded, match="name_length"):
        connect(namespace="x" * 2000).stats()


def test_an_unreachable_broker_is_unavailable_after_the_timeout(connect, vacant_address):
    client = connect(vacant_address, timeout=0.1)
    replay, weights = client.replay("t", capacity=1), client.weights("w")
    for call in (
        client.stats,
        lambda: replay.insert(np.ones(1)),
        lambda: replay.sample(1),
        lambda: next(replay.batches(1)),
        lambda: weights.publish(1),
        lambda: weights.subscribe().latest(),
    ):
        with pytest.raises(tb.Unavailable, match=vacant_address):
            call()
    client.close()


def test_a_calls_own_timeout_holds_when_no_broker_answers(connect, vacant_address):
    client = connect(vacant_address, timeout=None)
    with pytest.raises(tb.Timeout, match="has not answered"):
        client.replay("t", capacity=1).sample(1, timeout=0)
    with pytest.raises(tb.Timeout, match="has not answered"):
        client.weights("w").publish(1, timeout=0)


def test_leaving_the_block_flushes(connect):
    with connect() as client:
        replay = client.replay("t", capacity=500)
        for n in range(500):
            replay.insert(numbered(n, n + 1))
    assert contents(connect().replay("t")) == list(range(500))


def test_an_error_in_the_block_still_flushes_and_is_not_masked(connect):
    with pytest.raises(ZeroDivisionError), connect() as client:
        client.replay("t", capacity=5).insert(numbered(0, 2))
        client.finish()
        client.replay("t", capacity=5).insert(numbered(2, 3))
        raise ZeroDivisionError
    assert len(connect().replay("t")) == 2


def test_close_with_a_timeout_says_what_was_left_and_closes_anyway(connect):
    client, observer = connect(name="blocked"), connect()
    replay = client.replay("t", capacity=10, samples_per_insert=1, slack=0)
    for n in range(4):
        replay.insert(numbered(n, n + 1))
    with pytest.raises(tb.Timeout, match="rate limiter"):
        client.close(timeout=0)
    until(lambda: not listed(observer, "blocked"))


def test_a_closed_client_refuses_every_call(client):
    replay, weights = client.replay("t", capacity=10), client.weights("w")
    replay.insert(numbered(0, 1))
    subscriber, batches = weights.subscribe(), replay.batches(1)
    client.close()
    client.close()
    for call in (
        client.stats,
        replay.flush,
        lambda: replay.insert(numbered(0, 1)),
        lambda: replay.sample(1),
        lambda: next(batches),
        lambda: weights.publish(1),
        lambda: subscriber.load_into(np.zeros(1)),
    ):
        with pytest.raises(tb.Error, match="closed"):
            call()


def test_a_handle_keeps_its_client_alive_and_dropping_both_flushes_and_leaves(shared_broker, client, namespace):
    replay = tb.connect(shared_broker.address, namespace=namespace, name="dropped").replay("t", capacity=300)
    gc.collect(1)
    for n in range(300):
        replay.insert(numbered(n, n + 1))
    del replay
    until(lambda: not listed(client, "dropped"))
    assert len(client.replay("t")) == 300


@posix_only
def test_close_frees_every_thread_and_descriptor(shared_broker, connect, namespace, shm):
    def use_and_close():
        process, large = psutil.Process(), np.ones((1, 1 << 18))
        before = process.num_fds(), process.num_threads(), threading.active_count()
        with tb.connect(shared_broker.address, namespace=namespace, shm=shm) as client:
            replay, weights = client.replay("t", capacity=2), client.weights("w")
            replay.insert(large)
            weights.publish(large)
            batches, subscriber = replay.batches(1), weights.subscribe(push=True)
            kept = next(batches).data, subscriber.latest().data
        assert (process.num_fds(), threading.active_count()) == before[::2]
        until(lambda: process.num_threads() <= before[1])  # a joined thread lingers in the system's count
        return all(result.all() for result in kept)

    assert in_child(use_and_close)


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (tb.Timeout, TimeoutError),
        (tb.Unavailable, ConnectionError),
        (tb.Invalid, ValueError),
        (tb.LimitExceeded, Exception),
        (tb.Unauthorized, Exception),
        (tb.Finished, Exception),
    ],
)
def test_errors_have_their_bases_and_cross_processes(error, builtin):
    copy = pickle.loads(pickle.dumps(error("why")))
    assert isinstance(copy, tb.Error) and isinstance(copy, builtin)
    assert (type(copy), str(copy)) == (error, "why")
