"""A write that returned arrives, however late in the life of its client or its process it was made."""

import contextlib
import signal
import sys
import threading

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, in_child, in_thread, numbered, posix_only, run_script, start_script, until
from tests.proxy import REPLIES, Proxy


def _insert_from_a_thread_that_outlives_the_target(address, namespace, connects_early):
    def table():
        return tb.connect(address, namespace=namespace).replay("t", capacity=100)

    def act(replay):
        threading.main_thread().join()
        replay = replay or table()
        for n in range(50):
            replay.insert(numbered(n, n + 1))
        _insert_from_a_thread_that_outlives_the_target.kept = replay  # Nothing but the exit may flush it.

    threading.Thread(target=act, args=[table() if connects_early else None]).start()


@posix_only
@pytest.mark.parametrize("connects_early", [True, False], ids=["connected before", "connects after"])
def test_a_thread_that_outlives_its_childs_target_loses_nothing(client, shared_broker, namespace, connects_early):
    in_child(_insert_from_a_thread_that_outlives_the_target, shared_broker.address, namespace, connects_early)
    assert len(client.replay("t", capacity=100)) == 50


def test_exit_handlers_either_write_or_hear_that_they_cannot(client, shared_broker, namespace):
    script = """
        import atexit, sys

        def write(name, table=None):
            global kept
            kept = table or tb.connect(sys.argv[1], namespace=sys.argv[2]).replay("t", capacity=100)
            try:
                for _ in range(3):
                    kept.insert(np.zeros((1, 2)))
            except tb.Error as error:
                print(name, error)

        atexit.register(write, "new")
        atexit.register(lambda: write("old", table))
        import numpy as np, tensorbroker as tb
        table = tb.connect(sys.argv[1], namespace=sys.argv[2]).replay("t", capacity=100)
        table.insert(np.zeros((1, 2)))
        atexit.register(write, "early", table)
    """
    printed = run_script(script, shared_broker.address, namespace)
    assert printed.stdout == "old the client is closed\n"
    assert len(client.replay("t")) == (4 if "can't create new thread" in printed.stderr else 7)


def test_each_insert_that_races_close_raises_or_arrives(connect, client):
    def act(table, returned):
        with contextlib.suppress(tb.Error):
            while True:
                table.insert(numbered(0, 1))
                returned.append(1)

    for name in map(str, range(8)):
        writer, returned = connect(), []
        actors = [in_thread(act, writer.replay(name, capacity=1_000_000), returned) for _ in range(3)]
        until(lambda returned=returned: returned)
        writer.close()
        for actor in actors:
            actor.result(PATIENCE)
        assert len(client.replay(name)) == len(returned)


def test_a_second_close_waits_for_the_writes_as_the_first_does(connect, client, proxy):
    writer = connect(proxy.address)
    table = writer.replay("t", capacity=10)
    table.insert(numbered(0, 1))
    table.flush()
    connection = writer._connector.connection
    proxy.stall()
    table.insert(numbered(1, 2))
    first = in_thread(writer.close)
    until(lambda: connection.sealed)
    with pytest.raises(tb.Timeout):
        writer.close(timeout=0)
    with pytest.raises(tb.Error):
        first.result(PATIENCE)


@pytest.mark.system
@posix_only
def test_a_client_that_is_frozen_past_its_receipt_does_not_write_twice_after_a_restart(
    connect, namespace, tmp_path, vacant_address
):
    script = """
        import sys, tensorbroker as tb
        store = tb.connect(sys.argv[1], namespace=sys.argv[2], timeout=2).store()
        print(len(store))
        input()
        try:
            print(store.add("n"))
        except tb.Unavailable as error:
            print(error)
    """
    options = {"bind": vacant_address, "data_dir": tmp_path, "lease": 0.5}
    store = connect(vacant_address).store()
    with Proxy(vacant_address) as proxy, start_script(script, proxy.address, namespace) as frozen:
        with tb.serve(**options):
            frozen.stdout.readline()
            proxy.stall(REPLIES)
            print(file=frozen.stdin, flush=True)
            assert store.wait("n") == 1
            frozen.send_signal(signal.SIGSTOP)
        with tb.serve(**options):
            proxy.cut()
            proxy.resume()
            with pytest.raises(tb.Timeout):  # The receipt lasts for the client's timeout and ten leases.
                store.wait("never", timeout=2 + 10 * 0.5 + 1)
            frozen.send_signal(signal.SIGCONT)
            assert "may have been applied" in frozen.stdout.readline()
            assert store["n"] == 1


def test_a_large_version_is_refused_once_close_has_begun(connect):
    learner = connect(shm=False)
    weights = learner.weights("w")
    weights.publish(0)
    learner._connector.connection.sealed = True
    with pytest.raises(tb.Error, match="closed"):
        weights.publish(np.zeros(5_000_000, np.uint8))


def test_a_finished_write_does_not_hide_one_that_was_lost_otherwise(connect, client):
    writer = connect()
    tables = [writer.replay(name, capacity=1) for name in "az"]
    for table, failure in zip(tables, [tb.Finished("over"), tb.LimitExceeded("no room")], strict=True):
        table._local().states[0].inserts.fail(failure)
    with pytest.raises(tb.LimitExceeded):
        writer.close()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="may start no thread at exit")
def test_a_process_may_first_use_the_package_in_an_exit_handler(client, shared_broker, namespace):
    script = """
        import atexit, sys, threading, numpy as np

        @atexit.register
        def write():
            import tensorbroker as tb
            write.kept = tb.connect(sys.argv[1], namespace=sys.argv[2]).replay("t", capacity=9)
            for _ in range(3):
                write.kept.insert(np.zeros(1))
    """
    assert run_script(script, shared_broker.address, namespace).stderr == ""
    assert len(client.replay("t")) == 3
