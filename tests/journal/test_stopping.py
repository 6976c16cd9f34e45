"""A broker that is stopped with work under way finishes what it has begun, and the next one repeats none of it."""

import contextlib
import socket
import threading

import numpy as np
import psutil
import pytest

from tensorbroker._limits import CHUNK
from tensorbroker._posix import raise_descriptor_limit
from tensorbroker.net.address import Address
from tests.helpers import PATIENCE, in_thread, numbered, posix_only, stats_of, until
from tests.peer import Peer, layout

CHUNKS = 6


def begin_upload(peer):
    peer.greet()
    value = [layout("|u1", CHUNKS * CHUNK), CHUNKS * CHUNK, None]
    upload = peer.post("store.set", name="default", keys=["large"], values=[value], deferred=True)
    assert (answer := peer.receive()).get("op") == "pull", answer
    return upload


def is_draining(peer):
    """A broker that is draining still refuses a bad message, but starts no request."""
    probe = peer.post("broker.explain", request=0)
    marker = peer.post("cancel")
    if (answered := peer.receive()["id"]) == probe:
        assert peer.receive()["id"] == marker
    return answered == marker


def test_an_upload_that_has_begun_is_finished_and_kept(site, client, namespace):
    with Peer(site.address, namespace) as peer:
        upload = begin_upload(peer)
        stopped = in_thread(site.stop)
        until(lambda: is_draining(peer))
        for number in range(CHUNKS):
            peer.send({"op": "chunk", "id": upload}, bytes([number]) * CHUNK)
        until(lambda: peer.receive().get("applied"))
        stopped.result(PATIENCE)
    site.start()
    np.testing.assert_array_equal(client.store()["large"], np.repeat(np.arange(CHUNKS, dtype=np.uint8), CHUNK))


@pytest.mark.system
def test_an_upload_that_stalls_neither_holds_the_broker_nor_leaves_half_a_value(site, client, namespace):
    with Peer(site.address, namespace) as peer:
        peer.send({"op": "chunk", "id": begin_upload(peer)}, bytes(CHUNK))
        site.restart("stop")
    assert list(client.store()) == []


@pytest.mark.system
def test_writes_in_flight_at_a_stop_are_applied_once(site, client, connect):
    done, large = threading.Event(), np.ones(2 * CHUNK, np.uint8)

    def repeat(write):
        count = 0
        while not done.is_set():
            write(count)
            count += 1
        return count

    store = connect(site.address, shm=False).store()
    replay = connect(site.address, shm=False).replay("t", capacity=10_000_000)
    queue = connect(site.address, shm=False).queue("q", capacity=2, on_full="drop_oldest")
    writes = lambda _: store.add("n", 1), lambda n: replay.insert(numbered(n, n + 1)), lambda n: queue.put((n, large))
    writers = [in_thread(repeat, write) for write in writes]
    for _ in range(2):
        until(lambda: stats_of(store).get("writes", 0) > 5 and stats_of(queue).get("puts", 0) > 1)
        site.restart("stop")
    done.set()
    adds, inserts, puts = (writer.result(PATIENCE) for writer in writers)
    replay.flush()
    assert (store["n"], len(replay)) == (adds, inserts)
    assert [queue.pop()[0] for _ in range(len(queue))] == [puts - 2, puts - 1]


@pytest.mark.system
@posix_only
def test_a_broker_stops_though_thousands_of_connections_close_while_it_drains(site, client, namespace):
    raise_descriptor_limit()
    with Peer(site.address, namespace) as peer, contextlib.ExitStack() as crowd:
        upload, address = begin_upload(peer), Address.parse(site.address)
        for _ in range(2600):
            assert crowd.enter_context(socket.create_connection(address)).recv(1)  # ZeroMQ greets it.
        broker = psutil.Process(site.broker.pid)
        broker.terminate()
        until(lambda: is_draining(peer))
        crowd.close()
        for _ in range(CHUNKS):
            peer.send({"op": "chunk", "id": upload}, bytes(CHUNK))
        until(lambda: not broker.is_running() or broker.status() == psutil.STATUS_ZOMBIE)
