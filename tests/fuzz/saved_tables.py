"""`load` on saved tables whose records are forged under a valid checksum, against a dispatcher with no sockets."""

import itertools
import struct
from types import SimpleNamespace

import xxhash

import tensorbroker as tb
from tensorbroker.client.replay import saving
from tensorbroker.client.replay.description import Description
from tensorbroker.protocol.steps import MARKS
from tensorbroker.wire import CHUNK, FLOAT64
from tests.fuzz import shapes, volumes
from tests.fuzz.actor import Actor
from tests.fuzz.shapes import LIMITS
from tests.fuzz.tape import Packed, pack
from tests.fuzz.world import World

_PASSED = {}, {}, {"capacity": 4}, {"alpha": 0.5, "samples_per_insert": 2.0}, {"length": 2}, {"frames": {"obs": 1}}


class Backend:
    """What `load` needs of a table. The broker answers its requests, but its inserts are only checked and counted."""

    connection = SimpleNamespace(status=SimpleNamespace(limits=LIMITS))

    def __init__(self):
        self.world, self._ids, self.inserted = World(), itertools.count(), 0
        self.states = [SimpleNamespace(name="loaded")]
        self.world.tell(b"a", Actor("a", "shared", self.world).hello())

    def send(self, op, name, fields, data=b""):
        number = next(self._ids)
        header = {"op": op, "id": number, "name": name, "confirm": [number - 1], **fields}
        replies = [reply for reply in self.world.tell(b"a", header, [data] if data else []) if "id" in reply]
        assert replies, f"{op} would wait for ever"
        if error := replies[0].get("error"):
            raise getattr(tb, error)(replies[0]["message"])
        return replies[0]

    def ask(self, shard, verb, deadline, **fields):
        return SimpleNamespace(result=self.send(f"replay.{verb}", "loaded", fields))

    def bounds(self, deadline):
        return [self.send("replay.scan", "loaded", {"start": 0, "count": 0, "size": 0})]

    def open(self, deadline, **fields):
        self._opened = self.send("replay.open", "loaded", fields)

    def describe(self, deadline):
        return Description(
            self._opened["settings"] | {"like": self._opened["schema"]}, {}, LIMITS, self._opened.get("tuple_names")
        )

    def insert(self, table, columns, prioritized, pace, deadline):
        form = [*table.schema.columns, *[MARKS] * bool(table.length), *[FLOAT64] * prioritized]
        count = len(columns[0])
        found = [(column.dtype, column.shape) for column in columns]
        assert found == [(dtype, (count, *shape)) for dtype, shape, _ in form], "the items do not fit the table"
        assert sum(column.nbytes for column in columns) <= 2 * CHUNK, "a small file took much memory"
        self.inserted += count

    def catch_up(self, *_, **__):
        pass

    flush = raise_failure = catch_up


class Tables:
    def __init__(self, folder):
        self.path, self._backend = folder / "table", Backend()
        self.sound = {name: _records(name) for name in shapes.SETTINGS["replay"]}

    def read(self, tape):
        records, passed = list(tape.pick(list(self.sound.values()))), tape.pick(_PASSED)
        for _ in range(tape.pick((0, 1, 1, 1, 2))):
            if records:
                self._forge(records, tape)
        body = body_of(records)
        data = sealed(tape.damage(body) if tape.rarely(8) else body)
        spoilt = tape.damage(data) if tape.rarely(16) else data
        count = self.load(spoilt, passed)
        assert spoilt == data, "damage passed"
        return "loaded" if count else "empty"

    def load(self, data, passed):
        """Loads a file of these bytes into a new table, and returns how many items that got."""
        self.path.unlink(missing_ok=True)  # Some file systems write a file out at once if it is overwritten.
        self.path.write_bytes(data)
        self._backend.inserted = 0
        try:
            saving.load(self._backend, passed, False, self.path, None)
        finally:
            for table in self._backend.world.resources():
                self._backend.send("replay.delete", table.name, {})
        return self._backend.inserted

    def _forge(self, records, tape):
        at, how = tape.byte() % len(records), tape.byte() % 8
        meta, data = records[at]
        if how == 0:
            del records[at]
        elif how == 1:
            records.insert(at, tape.pick(tape.pick(list(self.sound.values()))))
        elif how == 2 and type(meta) is dict:
            records[at] = {**meta, "schema": Packed(shapes.schema(tape))}, data
        else:
            records[at] = (meta, tape.damage(data)) if data and how < 6 else (tape.mutate(meta), data)


def body_of(records):
    packed = [(pack(meta), data) for meta, data in records]
    parts = (struct.pack("<IQ", len(meta), len(data)) + meta + data for meta, data in packed)
    return b"tensorbroker table\1\0\0\0" + b"".join(parts)


def sealed(body):
    return body + xxhash.xxh3_128(body).digest()


def _records(name):
    """The records of a sound file, whose pages are a real table's."""
    source, records, own = Backend(), [], {"settings": Packed(shapes.SETTINGS["replay"][name])}
    for fields, data in volumes.inserts(name):
        source.send("replay.insert", name, own | fields, data)
    table = source.send("replay.scan", name, own | {"start": 0, "count": 0, "size": 0})
    for start in table["first"], table["first"] + 2:
        page = source.send("replay.scan", name, own | {"start": start, "count": 2, "size": CHUNK})
        (value,) = source.world.sessions.by_id["a"].replies[page["id"]].values
        records.append(({"count": page["count"], "sections": page["sections"]}, bytes(value.view(0, value.size))))
    saved = {key: value for key, value in table["settings"].items() if key != "shard"}
    return [({"settings": saved, "schema": fields["schema"], "tuple_names": shapes.TUPLE_NAMES}, b""), *records]
