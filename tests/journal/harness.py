"""An engine and its journal with no sockets, and ways to look at what they hold."""

import itertools
import os
import threading
import time

import numpy as np

from tensorbroker._limits import Limits
from tensorbroker.core.budget import Budget
from tensorbroker.core.engine import Engine
from tensorbroker.core.resource import Context
from tensorbroker.journal import clean_stop, folder
from tensorbroker.journal.journal import Journal
from tensorbroker.journal.records import scan
from tensorbroker.journal.recovery import Recovery
from tensorbroker.protocol.revisions import REVISION
from tensorbroker.protocol.server_session import Reply, Session
from tensorbroker.wire import header, multipart
from tensorbroker.wire.codec import Flat, decode
from tensorbroker.wire.form import form_of
from tensorbroker.wire.inference import infer
from tensorbroker.wire.value import Value, fill, span
from tests.helpers import PATIENCE, numbered

LIMITS = Limits()

_ids = itertools.count(1)


def recover(path, salvage=False):
    """An engine with what the folder holds, and the report. Nothing is written."""
    context = Context(LIMITS, Budget(1 << 30), lambda _, size, now: Value(b"", size, [np.zeros(size, "u1")]), 0)
    engine = Engine(context)
    return engine, Recovery(path, engine, time.time(), salvage=salvage)


def held(engine):
    """All that an engine holds, by kind and name, in the terms of `Model`."""
    namespace = engine.namespaces.get("n")
    found = {key: _held(resource) for key, resource in namespace.resources.items()} if namespace else {}
    resources = namespace.resources.values() if namespace else ()
    found["finished queues"] = [resource.name for resource in resources if resource.finished]
    found["finished"] = namespace and namespace.finished
    return {key: value for key, value in found.items() if value}


def _held(resource):
    if resource.kind == "store":
        return {key: decode(entry.value, LIMITS) for key, entry in resource.entries.items()}
    if resource.kind == "queue":
        return [decode(value, LIMITS) for _, _, value in resource.listing(0)]
    if resource.kind == "weights":
        return resource.version and (resource.version, decode(resource.newest.values[0], LIMITS))
    if (contents := resource.storage) is None:
        return []
    slots = np.arange(contents.first, contents.end) % contents.ring.slots
    n, obs = contents.rows(slots).columns
    assert (obs == n[:, None]).all(), "an item is torn"
    masses = resource.selector.tree.leaves[slots] if resource.settings["alpha"] else np.ones(len(n))
    return list(zip(n.tolist(), masses.tolist(), strict=True))


def image(path):
    """Every file's bytes, and None for each folder."""
    return {item.relative_to(path): item.read_bytes() if item.is_file() else None for item in sorted(path.rglob("*"))}


def restore(files, path):
    path.mkdir()
    for name, data in files.items():
        (path / name).mkdir() if data is None else (path / name).write_bytes(data)
    return path


def disk_bytes(path):
    return sum(item.stat().st_size for item in path.rglob("*") if item.is_file())


def files_of(path, kind, suffix=".log"):
    return sorted(path.glob(f"{kind}-*/*{suffix}"))


def records_of(file, *types):
    return [record for record in scan(file) if record.header["type"] in types]


def crashed(path):
    """Makes a folder that was closed cleanly look as if its broker had been killed."""
    (path / clean_stop.NAME).unlink()


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 0x40
    file.write_bytes(data)


class Harness:
    """One client of one broker's run. Each resource is named after its kind, unless told."""

    def __init__(self, path, fsync="never", salvage=False):
        self._lock, self._news = folder.claim(path), threading.Event()
        self.session = Session("client", 60, 0)
        self.session.namespace, self.session.wire_revision = "n", REVISION
        self.engine, self.recovery = recover(path, salvage)
        self.journal = Journal(path, fsync, self._news.set)
        self.journal.resume(self.recovery, self.engine.context, self._remember, time.time())
        self.engine.context.change_log = self.journal

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.journal.close()
        os.close(self._lock)

    @property
    def held(self):
        return held(self.engine)

    def resource(self, kind):
        return self.engine.namespaces["n"].resources[kind, kind]

    def submit(self, op, *values, **fields):
        fields = {"op": op, "id": next(_ids), "name": op.split(".")[0], **fields}
        if "settings" in fields:
            fields["settings"] = header.dumps(fields["settings"])
        request = self.session.parse(fields, LIMITS, time.time())
        if values:
            manifest, messages = multipart.split(values, lambda value: False)
            request.reassembler = multipart.Reassembler(list(map(list, manifest)), LIMITS, None)
            request.reassembler.add([frame for frames in messages for frame in frames])
            request.size, request.values = request.reassembler.expected, request.reassembler.finish(bytes)
        self.last_id = request.id
        self.engine.submit(request, time.time())
        return self.session.replies.get(request.id)

    def call(self, op, *values, **fields):
        """Returns the result once the journal has let the reply out, and confirms it."""
        reply = self.submit(op, *values, **fields)
        self.turn_until(lambda: not reply.held)
        self.session.confirm([self.last_id])
        return reply.result

    def turn_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while True:
            self._news.clear()
            self.journal.turn()
            self.journal.effects.clear()
            if condition():
                return
            assert time.monotonic() < deadline, "the journal hangs"
            self._news.wait(0.01)

    def settle(self):
        """Waits until nothing is left to write or to tidy."""
        self.turn_until(lambda: not self.journal._busy)

    def set(self, entries, **fields):
        return self.call("store.set", *map(value_of, entries.values()), keys=list(entries), **fields)

    def put(self, item, capacity=1000):
        return self.call("queue.put", value_of(item), settings={"capacity": capacity})

    def put_run(self, numbers, capacity=1000, via=None, **fields):
        """Puts Python integers, as one run."""
        form = form_of(Flat(0, LIMITS).data, LIMITS)
        rows = b"".join(form.pack([], [n]) for n in numbers)
        fields |= {"runs": [[form.data, len(numbers), 0, None]], "settings": {"capacity": capacity}}
        return (via or self.call)("queue.put", Value(b"", len(rows), [rows]), **fields)

    def ack(self, *positions):
        ids = [item_id for item_id, _, _ in self.resource("queue").listing(0)]
        return self.call("queue.settle", ack=[ids[position] for position in positions])

    def publish(self, tree):
        return self.call("weights.publish", value_of(tree), value_of(None))

    def insert(self, start, stop, priorities=None, width=3, via=None, **settings):
        batch = numbered(start, stop, width)
        arrays = [*batch.values(), *([] if priorities is None else [np.asarray(priorities, float)])]
        fields = {"schema": infer(batch, LIMITS, axes=1).data, "prioritized": priorities is not None}
        return (via or self.call)("replay.insert", _columns(arrays), count=stop - start, settings=settings, **fields)

    def update(self, numbers, priorities):
        ids = np.asarray(numbers, np.int64) + self.resource("replay").origin
        return self.call("replay.update", _columns([ids, np.asarray(priorities, float)]), count=len(ids))

    def _remember(self, client, request_id, patience, result):
        self.session.remember(request_id, Reply(result))
        return self.session


def value_of(tree):
    return Flat(tree, LIMITS).snapshot()


def _columns(arrays):
    fill(data := np.zeros(span(arrays), np.uint8), arrays)
    return Value(b"", len(data), [data])
