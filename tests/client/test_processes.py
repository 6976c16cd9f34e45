"""Handles under pickle, fork and spawn, and what a process does as it exits."""

import pickle
import textwrap

import numpy as np
import pytest

from tests.helpers import (
    PATIENCE,
    contents,
    in_child,
    in_thread,
    numbered,
    posix_only,
    run_script,
    start_python,
    stats_of,
    until_waiting,
)

METHODS = [pytest.param("fork", marks=posix_only), "spawn"]


def act(client, replay, weights, subscriber):
    """Uses every kind of handle, and leaves its inserts to the exit."""
    target = np.zeros(1)
    seen = subscriber.load_into(target), target[0], weights.publish(np.full(1, 2.0)), "broker" in client.stats()
    for n in range(1, 300):
        replay.insert(numbered(n, n + 1))
    return seen


@pytest.mark.parametrize("method", METHODS)
def test_handles_work_in_a_child_which_flushes_as_it_exits(client, method):
    replay, weights = client.replay("t", capacity=400), client.weights("w")
    subscriber = weights.subscribe(push=True)
    weights.publish(np.ones(1))
    subscriber.load_into(np.zeros(1))
    replay.insert(numbered(0, 1))
    replay.flush()
    assert in_child(act, client, replay, weights, subscriber, method=method) == (1, 1, 2, True)
    replay.insert(numbered(300, 301))
    assert contents(replay) == list(range(301))
    assert subscriber.latest().version == 2


def test_handles_pickled_apart_keep_their_options_and_share_one_connection(connect):
    client = connect(name="pickled")
    originals = client, client.replay("t", capacity=7), client.weights("w")
    copy, replay, weights = (pickle.loads(pickle.dumps(original)) for original in originals)
    with copy:
        assert (replay.settings["capacity"], weights.publish(1)) == (7, 1)
        client.close()
        assert [peer["name"] for peer in copy.stats()["clients"]].count("pickled") == 1


@posix_only
def test_a_forked_child_does_not_repeat_its_parents_pending_inserts(connect):
    replay = connect().replay("t", capacity=100, samples_per_insert=1, slack=0)
    for n in range(6):
        replay.insert(numbered(n, n + 1))
    until_waiting(replay)
    in_child(lambda: (len(replay.sample(50).ids), replay.flush()))
    replay.flush()
    assert stats_of(replay)["inserts"] == 6


@posix_only
def test_closing_in_a_forked_child_leaves_the_parents_client_and_broker_alone(shared_broker, client):
    replay = client.replay("t", capacity=10)
    sample = in_thread(replay.sample, 1)
    until_waiting(replay)
    in_child(lambda: (client.close(), shared_broker.close()))
    assert stats_of(replay)["waiting"] == 1
    replay.insert(numbered(4, 5))
    assert sample.result(PATIENCE).data["n"] == 4


@posix_only
def test_an_iterator_that_another_thread_holds_at_a_fork_works_in_the_child(client):
    replay = client.replay("t", capacity=10)
    batches = replay.batches(1, prefetch=2)
    blocked = in_thread(next, batches)
    until_waiting(replay, 2)

    def child():
        replay.insert(numbered(4, 5))
        return next(batches).data["n"].item()

    assert in_child(child) == blocked.result(PATIENCE).data["n"] == 4


def test_a_script_that_never_closes_flushes_and_exits_in_silence(shared_broker, client, namespace):
    script = """
        import sys, numpy as np, tensorbroker as tb
        client = tb.connect(sys.argv[1], namespace=sys.argv[2])
        replay = client.replay("t", capacity=5000)
        for _ in range(3000):
            replay.insert(np.ones((1, 1000)))
        batches, subscriber = replay.batches(1), client.weights("w").subscribe()
        next(batches)
        for _ in range(1000):
            replay.insert(np.ones((1, 1000)))
        assert "torch" not in sys.modules
    """
    assert run_script(script, shared_broker.address, namespace).stderr == ""
    assert len(client.replay("t")) == 4000


@pytest.mark.system
def test_an_exit_that_loses_writes_says_so(shared_broker, client, namespace):
    script = """
        import sys, numpy as np, tensorbroker as tb
        client = tb.connect(sys.argv[1], namespace=sys.argv[2], timeout=2)
        replay = client.replay("t", capacity=5, samples_per_insert=1, slack=0)
        for _ in range(3):
            replay.insert(np.ones(2))
    """
    assert "lost some writes" in run_script(script, shared_broker.address, namespace).stderr


@posix_only
def test_a_child_of_a_bare_fork_flushes_and_spares_the_broker_that_it_inherited():
    script = """
        import os, sys, numpy as np, tensorbroker as tb
        with tb.serve() as broker:
            replay = tb.connect(broker.address).replay("t", capacity=5000)
            len(replay)
            if not os.fork():
                for _ in range(2000):
                    replay.insert(np.ones((1, 1000)))
                sys.exit()
            print(os.wait()[1], len(replay))
    """
    assert run_script(script).stdout == "0 2000\n"


@posix_only
def test_a_forkserver_child_flushes_a_client_that_its_module_made_on_import(shared_broker, client, namespace, tmp_path):
    script = f"""
        import multiprocessing, sys, numpy as np, tensorbroker as tb
        replay = tb.connect({shared_broker.address!r}, namespace={namespace!r}).replay("t", capacity=5000)

        def act():
            replay.insert(np.ones(1))
            sys.setswitchinterval(100)  # the I/O thread gets no turn unless the exit waits for it
            for _ in range(999):
                replay.insert(np.ones(1))

        if __name__ == "__main__":
            child = multiprocessing.get_context("forkserver").Process(target=act)
            child.start()
            child.join()
    """
    (tmp_path / "actor.py").write_text(textwrap.dedent(script))
    with start_python(tmp_path / "actor.py") as process:
        assert process.communicate(timeout=PATIENCE) == ("", "")
    assert len(client.replay("t")) == 1000
