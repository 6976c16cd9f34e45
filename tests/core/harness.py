"""An engine with no sockets, on a clock that the test turns."""

import itertools

import numpy as np

from tensorbroker._limits import Limits
from tensorbroker.core.budget import Budget
from tensorbroker.core.engine import Engine
from tensorbroker.core.resource import Context
from tensorbroker.protocol.revisions import REVISION
from tensorbroker.protocol.server_session import Session
from tensorbroker.wire import header, multipart, schema
from tensorbroker.wire.inference import infer
from tensorbroker.wire.value import Value, fill, span

ITEM = infer(0, Limits(), axes=0).data  # one int64


def _buffer(session, size, now):
    return Value(b"", size, [np.zeros(size, np.uint8)])


class NoPool:
    """Stands for the pool of a broker that has no shared memory."""

    path = folder = None

    def stats(self):
        return {"segments": 0, "bytes": 0, "created": 0}

    def is_proved_by(self, nonce):
        return False


class Harness:
    """Drives one table, "t", whose items are their own numbers."""

    settles = True  # Each request is followed by as many turns of the loop as its work takes.

    def __init__(self, limits=None, **settings):
        self.now, self.inserted = 1e9, 0
        self.context = Context(limits or Limits(), Budget(1 << 30), _buffer, 8e8)
        self.engine = Engine(self.context)
        self._settings, self._ids = header.dumps(settings), itertools.count(1)
        self.session = self.join()

    def join(self):
        session = Session(f"client-{next(self._ids)}", 60, self.now)
        session.namespace, session.wire_revision = "n", REVISION
        return session

    def submit(self, op, *arrays, session=None, trees=(), **fields):
        fields = {"op": op, "id": next(self._ids), "name": "t", "settings": self._settings, **fields}
        request = (session or self.session).parse(fields, self.context.limits, self.now)
        if arrays:
            fill(data := np.zeros(span(arrays), np.uint8), arrays)
            request.reassembler = multipart.Reassembler([[b"", len(data), None]], self.context.limits, None)
            request.reassembler.add([data])
            request.size, request.values = len(data), request.reassembler.finish(bytes)
        if trees:  # These are values that have no bytes beside their layouts.
            request.reassembler = multipart.Reassembler([[tree.layout, 0, None] for tree in trees], Limits(), None)
            request.values = request.reassembler.finish(bytes)
        self.engine.submit(request, self.now)
        while self.engine.busy and self.settles:
            self.engine.turn(self.now)
        self.context.change_log.effects.clear()
        return request

    def insert(self, count, priorities=None, **fields):
        columns = [np.arange(self.inserted, self.inserted + count)]
        columns += [] if priorities is None else [np.asarray(priorities, float)]
        self.inserted += count
        return self.submit("replay.insert", *columns, count=count, schema=ITEM, prioritized=len(columns) > 1, **fields)

    def update(self, ids, priorities):
        request = self.submit("replay.update", np.asarray(ids), np.asarray(priorities, float), count=len(ids))
        assert outcome(request) == "done"

    def request_sample(self, count=1, beta=0.4, **fields):
        return self.submit("replay.sample", count=count, beta=beta, **fields)

    def sample(self, count, beta=0.4):
        """Ids, weights, probabilities and items."""
        request = self.request_sample(count, beta)
        (value,) = self.session.replies[request.id].values
        self.session.confirm([request.id])
        return schema.split(value, [*schema.SAMPLE_INFO, schema.INT64], count)

    def wait(self, seconds):
        self.now += seconds
        self.engine.expire(self.now)


def outcome(request):
    """One of "waiting", "done", or the name of an error."""
    reply = request.session.replies.get(request.id)
    return "waiting" if reply is None else reply.result.get("error", "done")
