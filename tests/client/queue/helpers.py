"""Items that say which they are, and a way to make sure that some travel together."""

import contextlib
import threading
from unittest import mock

import numpy as np

from tests.helpers import PATIENCE, stats_of, until

SIZE = 1024
MID_SIZED = 100 << 10


def item(n, size=SIZE):
    return {"n": n, "data": np.full(size // 4, n, np.int32)}


def number_of(item):
    assert (item["data"] == item["n"]).all(), "the item is torn"
    return item["n"]


def numbers_in(batch):
    """The numbers of a stacked batch."""
    assert (batch["data"] == batch["n"][:, None]).all(), "an item is torn"
    return batch["n"].tolist()


def take(queue, count):
    return [number_of(queue.pop(timeout=PATIENCE)) for _ in range(count)]


def take_all(queue):
    return take(queue, len(queue))


def until_holding(queue, count):
    until(lambda: stats_of(queue).get("size") == count)


@contextlib.contextmanager
def together(queue):
    """Holds the client's I/O thread, so that the block's background puts are all there when it next looks."""
    queue._local().attach(queue._address, None)  # The first put would otherwise wait for the settings.
    connection, held, released = queue._connector.connection, threading.Event(), threading.Event()
    connection.post(lambda: (held.set(), released.wait(PATIENCE)))
    try:
        assert held.wait(PATIENCE)
        with mock.patch.object(connection, "borrow", lambda _: None):  # A loan would wait for that thread.
            yield
    finally:
        released.set()


def put_run(queue, numbers, size=SIZE, version=None):
    """Puts items as one run, if the queue has no capacity. A capacity bounds a run to about a quarter of it."""
    connection = queue._connector.connection
    with together(queue):
        connection.forms.pack(item(0, size), connection.status.limits)  # A tree has no form at its first sighting.
        for n in numbers:
            queue.put(item(n, size), version=version, wait=False)
