"""Listing the shards, and what a client does to all of them."""

import gc
import pickle
import threading

import psutil
import pytest

import tensorbroker as tb
from tests.client.shards.helpers import collector, figures
from tests.helpers import PATIENCE, in_child, in_thread, numbered, posix_only, run_script, stats_of, until

ORDER = "same shards, each once and in the same order"


def test_a_string_and_the_environment_may_list_shards(client, join, addresses, monkeypatch):
    replay = client.replay("t", capacity=9)
    replay.insert(numbered(0, 9))
    replay.flush()
    monkeypatch.setenv("TENSORBROKER_ADDRESS", ",".join(addresses))
    assert len(join(", ".join(addresses)).replay("t")) == len(join(None).replay("t")) == 9
    assert isinstance(replay, tb.Replay)
    assert all(address in repr(client) for address in addresses)


def test_a_list_of_one_is_a_plain_client(join, addresses):
    join(addresses[:1]).replay("t", capacity=9).insert(numbered(0, 9))
    assert len(join(addresses[0]).replay("t").sample(3).ids) == 3


@pytest.mark.parametrize(
    ("listed", "reason"),
    [
        ([], "1 to 64"),
        ([f"127.0.0.1:{port}" for port in range(1, 66)], "1 to 64"),
        (["localhost:1", "tcp://127.0.0.1:1"], "listed twice"),
        ("127.0.0.1:1,", "not of the form"),
        (["127.0.0.1:1", None], "not of the form"),
    ],
)
def test_a_bad_list_is_refused(listed, reason):
    with pytest.raises(tb.Invalid, match=reason):
        tb.connect(listed)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (0, 1), (0,), (2,)])
@pytest.mark.parametrize("settings", [{}, {"capacity": 9}], ids=["attaching", "creating"])
def test_another_order_or_count_is_an_error_that_says_so(client, join, addresses, order, settings):
    replay = client.replay("t", capacity=9)
    replay.insert(numbered(0, 3))
    other = join([addresses[index] for index in order]).replay("t", **settings)
    for call in lambda: other.insert(numbered(0, 3)), lambda: other.sample(1), lambda: len(other):
        with pytest.raises(tb.Invalid, match=ORDER):
            call()
    assert len(replay) == 3


def test_one_broker_under_two_addresses_is_an_error(join, addresses, proxy):
    with pytest.raises(tb.Invalid, match=ORDER):
        len(join([addresses[0], proxy.address]).replay("t", capacity=8))


def test_settings_are_totals_and_are_compared(client, join):
    passed = {"capacity": 100, "max_bytes": 10_000, "min_size": 10, "samples_per_insert": 2, "slack": 30}
    assert len(client.replay("t", **passed)) == 0
    attached = join().replay("t")
    assert attached.settings == {**passed, "alpha": 0, "frames": None, "compress": True}
    assert figures(attached, "shard") == [[0, 3], [1, 3], [2, 3]]
    with pytest.raises(tb.Invalid, match=r"capacity=100.*capacity=99"):
        len(client.replay("t", capacity=99))
    with pytest.raises(tb.Invalid, match="too small to spread over 3 shards"):
        client.replay("tiny", capacity=2)


def test_a_client_that_attaches_waits_for_the_creator(client, join):
    attached = join().replay("t")
    with pytest.raises(tb.Timeout, match="nobody has created"):
        attached.sample(1, timeout=0)
    writing = in_thread(attached.insert, numbered(0, 9))
    replay = client.replay("t", capacity=9, min_size=9)
    assert len(replay.sample(4, timeout=PATIENCE).ids) == 4
    writing.result(PATIENCE)


def test_all_but_tables_lives_on_the_first_address(client, join, addresses, namespace):
    client.store()["k"] = 1
    client.queue("q", capacity=2).put(2)
    client.weights("w").publish(3)
    first = join(addresses[0])
    assert (first.store()["k"], first.queue("q").pop(), first.weights("w").subscribe().latest().data) == (1, 2, 3)
    assert client.stats()["broker"]["pid"] == first.stats()["broker"]["pid"]
    assert namespace not in join(addresses[1]).stats()["namespaces"]


def test_finish_stops_writers_and_learners_and_reset_starts_anew(client, join):
    replay, actor = client.replay("t", capacity=30, min_size=20), join()
    writer = actor.replay("t")
    writer.insert(numbered(0, 9))
    writer.flush()
    learning = in_thread(list, replay.batches(4))
    client.finish()
    assert learning.result(PATIENCE) == []
    with pytest.raises(tb.Finished):
        replay.sample(1)
    writer.insert(numbered(0, 9))
    with pytest.raises(tb.Finished):
        writer.flush()
    actor.close()  # the other shards' refusals were the same news
    client.reset()
    assert figures(replay, "size") == [None] * 3
    replay.insert(numbered(50, 70, width=5))
    assert collector(replay)[1].tolist() == list(range(50, 70))


def test_delete_reaches_every_shard_and_an_iterator_goes_on_with_the_next_table(client, join):
    replay = client.replay("t", capacity=9)
    replay.insert(numbered(0, 9))
    batches = join().replay("t").batches(4, prefetch=0)
    next(batches)
    replay.delete()
    assert figures(replay, "size") == [None] * 3
    waiting = in_thread(next, batches)
    client.replay("t", capacity=30).insert(numbered(100, 130))
    assert waiting.result(PATIENCE).data["n"].min() >= 100


def _insert_and_sample(replay):
    replay.insert(numbered(3, 9))
    return len(replay.sample(5).ids)


@posix_only
def test_a_forked_child_reconnects_and_flushes_every_shard_at_its_exit(client):
    replay = client.replay("t", capacity=90)
    replay.insert(numbered(0, 3))
    batches = replay.batches(2)
    next(batches)
    assert in_child(lambda: (_insert_and_sample(replay), len(next(batches).ids))) == (5, 2)
    in_child(replay.insert, numbered(9, 30))
    assert collector(replay)[1].tolist() == list(range(30))


def test_clients_and_handles_can_be_pickled(client):
    copy, replay = pickle.loads(pickle.dumps((client, client.replay("t", capacity=90))))
    assert _insert_and_sample(replay) == 5
    copy.close()
    assert len(client.replay("t")) == 6


@pytest.mark.parametrize("way", ["close", "drop"])
def test_closing_or_dropping_flushes_and_frees_every_thread_and_socket(client, addresses, namespace, way):
    replay = client.replay("t", capacity=90)
    len(replay)
    threads, sockets = set(threading.enumerate()), len(psutil.Process().net_connections())
    other = tb.connect(addresses, namespace=namespace)
    _insert_and_sample(other.replay("t"))
    other.replay("t").insert(numbered(0, 30))
    if way == "close":
        other.close()
    del other
    gc.collect()
    until(lambda: set(threading.enumerate()) <= threads and len(psutil.Process().net_connections()) <= sockets)
    assert len(replay) == 36


def test_closing_ends_the_calls_that_wait(client):
    replay = client.replay("t", capacity=9)
    waits = [in_thread(replay.sample, 1), in_thread(next, replay.batches(1))]
    until(lambda: stats_of(replay) and len(replay._local().carrier._waiting) == 5)
    client.close()
    for wait in waits:
        with pytest.raises(tb.Error, match="closed"):
            wait.result(PATIENCE)
    client.close()


def test_another_order_is_an_error_even_with_no_table(client, join, addresses):
    client.store()["k"] = 1
    until(lambda: all(shard.status.epoch for shard in client._connector.cluster.shards))
    other = join(addresses[::-1])
    for call in lambda: other.store()["k"], lambda: other.queue("q", capacity=1).put(1):
        with pytest.raises(tb.Invalid, match=ORDER):
            call()


@pytest.mark.system
def test_each_shard_may_be_behind_a_relay(client, join, addresses):
    with tb.serve(upstream=addresses[0]) as first, tb.serve(upstream=addresses[1]) as second:
        relayed = join([first.address, second.address, addresses[2]])
        replay = relayed.replay("t", capacity=30)
        replay.insert(numbered(0, 30))
        assert collector(replay)[1].tolist() == collector(client.replay("t"))[1].tolist() == list(range(30))
        relayed.close()
        with pytest.raises(tb.Invalid, match=ORDER):
            len(join([second.address, first.address, addresses[2]], timeout=20).replay("t"))


@posix_only
@pytest.mark.system
def test_every_call_survives_ctrl_c_at_any_moment(client, addresses, namespace):
    replay = client.replay("t", capacity=900, alpha=1)
    replay.insert(numbered(0, 900))
    replay.flush()
    script = """
        import random, signal, sys
        import tensorbroker as tb

        with tb.connect(sys.argv[1], namespace=sys.argv[2]) as client:
            replay = client.replay("t")
            batches = replay.batches(16, timeout=30)
            replay.insert(next(batches).data)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            for _ in range(500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 4e-3))
                    for _ in range(20):  # an interrupt in a finalizer is swallowed
                        sample = next(batches)
                        replay.update_priorities(sample.ids, sample.weights)
                        replay.insert(replay.sample(4, timeout=30).data)
                        len(replay)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    pass
            print(len(next(batches).ids), len(replay))
    """
    assert run_script(script, ",".join(addresses), namespace).stdout.split() == ["16", "900"]
