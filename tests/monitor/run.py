"""A run with no sockets, on a clock that the test turns, with the default lease."""

import itertools

import numpy as np

from tensorbroker._limits import Limits
from tensorbroker.core.budget import Budget
from tensorbroker.core.engine import Engine
from tensorbroker.core.resource import Context
from tensorbroker.core.weights import Weights
from tensorbroker.monitor.query import Query
from tensorbroker.server.sessions import Sessions
from tensorbroker.server.stats import Reporter
from tensorbroker.wire import header, multipart
from tensorbroker.wire.value import Value, fill, span
from tests.core.harness import ITEM, NoPool
from tests.peer import NONE

LEASE = 30


def _buffer(session, size, now):
    return Value(b"", size, [np.zeros(size, np.uint8)])


class Run:
    def __init__(self, max_memory=1 << 30, **shared):
        self.now, self._ids = 1000.0, itertools.count(1)
        context = Context(Limits(), Budget(max_memory), _buffer, 1.7e9, **shared)
        self.engine = Engine(context)
        self.sessions = Sessions(self.engine, NoPool(), LEASE)
        self.reporter = Reporter(self.engine, self.sessions, NoPool(), self.now)

    def join(self, name="client", namespace="n", pid=1):
        key = str(next(self._ids))
        hello = {"client": key, "patience": 60, "attempt": 0, "namespace": namespace, "name": name}
        return self.sessions.attach(key.encode(), {**hello, "host": "here", "pid": pid}, self.now)

    def ask(self, session, op, name="t", values=(), frames=(), **fields):
        request = session.parse({"op": op, "id": next(self._ids), "name": name, **fields}, Limits(), self.now)
        if values:
            request.reassembler = multipart.Reassembler(values, Limits(), None)
            request.reassembler.add(frames)
            request.values = request.reassembler.finish(bytes)
        self.engine.submit(request, self.now)
        self.engine.context.change_log.effects.clear()
        return request

    def create(self, session, kind, name="t", **settings):
        self.ask(session, f"{kind}.open", name, settings=header.dumps(settings))

    def insert(self, session, count=1, name="t"):
        data = np.zeros(8 * count, np.uint8)
        return self.ask(session, "replay.insert", name, [[b"", len(data), None]], [data], count=count, schema=ITEM)

    def sample(self, session, count=1, name="t", **fields):
        return self.ask(session, "replay.sample", name, count=count, beta=0.4, **fields)

    def put(self, session, name="t"):
        return self.ask(session, "queue.put", name, [NONE])

    def update(self, session, ids):
        arrays = [np.asarray(ids, np.int64), np.ones(len(ids))]
        fill(data := np.zeros(span(arrays), np.uint8), arrays)
        return self.ask(session, "replay.update", "t", [[b"", len(data), None]], [data], count=len(ids))

    def take(self, session, **fields):
        """Gets one item of a queue, and returns its id in a list."""
        request = self.ask(session, "queue.get", count=1, **fields)
        return session.replies[request.id].result["items"]

    def publish(self, session, name="w"):
        self.ask(session, "weights.publish", name, [NONE, NONE])

    def load(self, session):
        weights = self.engine.namespaces[session.namespace].find(Weights, "w")
        session.note_loads({"w": [weights.origin, weights.version]}, Limits(), self.now)

    def wait(self, seconds):
        self.now += seconds
        self.engine.expire(self.now)

    def seconds(self, count):
        """Counts out seconds, in none of which anything may be wrong."""
        for second in range(count):
            yield second
            self.wait(1)
            assert self.stats()["diagnosis"] == []

    def stats(self, session=None, **query):
        answers = []
        self.reporter.ask(Query(**query), lambda snapshot, now: answers.append(snapshot), self.now, session)
        while self.reporter.busy:
            self.reporter.advance(self.now)
        return answers[0]

    def codes(self):
        return [finding["code"] for finding in self.stats()["diagnosis"]]
