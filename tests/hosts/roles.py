"""What the tests run on their hosts."""

import itertools
import threading

import numpy as np

import tensorbroker as tb
from tests.helpers import PATIENCE, contents, in_thread, numbered, stats_of, until

PORT = 5555
LOCAL = f"127.0.0.1:{PORT}"
SMALL, LARGE = 1_000_000, 12_000_000
"""Sizes of a model: one that may be pushed, and one that is always fetched, in chunks."""


def serve(host, **options):
    """Starts a broker or a relay for every interface of a host, and returns its address for the other hosts."""
    host.make(tb.serve, bind=f"0.0.0.0:{PORT}", insecure=not options.get("keys"), **options).ready()
    return f"{host.ip}:{PORT}"


def model(size, version):
    """Of which the actor is a quarter. The values are exact in bfloat16."""
    values = ((np.arange(size // 4) + version) % 251).astype(np.float32)
    return dict(zip(("actor", "critic"), np.split(values, [len(values) // 4]), strict=True))


class User:
    """A client, whose methods check what they receive."""

    def __init__(self, address, **options):
        self._client = tb.connect(address, **options)
        self._weights = self._client.weights("policy")
        self._client.stats()

    def clients(self):
        return {client["name"]: client for client in self._client.stats()["clients"]}

    def publish(self, size, version, **options):
        self._weights.publish(model(size, version), version=version, **options)
        self._weights.flush()

    def subscribe(self, size, *, only=None, push=None):
        self._size, self._subscriber = size, self._weights.subscribe(only=only, push=push)
        self._own = {key: np.zeros_like(net) for key, net in model(size, 0).items() if only is None or key in only}

    def load(self, *, wait=True):
        """Without `wait` it polls, as an actor does between its steps."""
        version = until(lambda: self._subscriber.load_into(self._own, wait=wait, timeout=PATIENCE))
        published = model(self._size, version)
        assert all(np.array_equal(net, published[key]) for key, net in self._own.items())
        return version

    def put(self, size):
        self._client.queue("items", capacity=4).put(model(size, 0))

    def pop(self, size):
        item = self._client.queue("items").pop(timeout=PATIENCE)
        assert all(np.array_equal(item[key], net) for key, net in model(size, 0).items())

    def share(self):
        self._client.store().shared("live", like=np.zeros(4))


class Ledger:
    """A client that writes numbered rounds to a table, a queue and a counter, or reads what they hold."""

    ROWS = 5

    def __init__(self, address, **options):
        self._client, self._rounds = tb.connect(address, **options), itertools.count()
        self._table, self._queue = (
            open_("log", capacity=100_000) for open_ in (self._client.replay, self._client.queue)
        )
        self._store, self._stop = self._client.store(), threading.Event()

    def write(self):
        """Sends one round's three writes at once, so that none waits for the reply to another."""
        number = next(self._rounds)
        self._table.insert(numbered(number * self.ROWS, (number + 1) * self.ROWS))
        put, added = in_thread(self._queue.put, number), in_thread(self._store.add, "count", 1)
        self._table.flush()
        put.result()
        assert added.result() == number + 1

    def keep_writing(self):
        def write():
            while not self._stop.is_set():
                self.write()

        self._writing = in_thread(write)

    def stop(self):
        """Returns how many rounds were acknowledged."""
        self._stop.set()
        self._writing.result(PATIENCE)
        return next(self._rounds)

    def applied(self):
        """How many rounds have reached the table, the queue and the counter."""
        return stats_of(self._table).get("inserts", 0) // self.ROWS, len(self._queue), self._store.get("count", 0)

    def audit(self, rounds):
        assert self.applied() == (rounds,) * 3
        assert contents(self._table) == list(range(rounds * self.ROWS))
        assert [self._queue.pop() for _ in range(rounds)] == list(range(rounds))
