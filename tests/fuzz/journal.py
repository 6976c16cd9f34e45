"""The journal's reader, on one spoilt file at a time.

`scan` may give no record that was not written. `Recovery` may raise `tb.Error` and nothing else, and a broker must be
able to serve what it accepts.
"""

from collections import Counter

import msgpack

import tensorbroker as tb
from tensorbroker.core import inspection
from tensorbroker.core.replay.table import Table
from tensorbroker.journal import clean_stop
from tensorbroker.journal.records import FILE_HEADER, Record, scan
from tensorbroker.journal.recovery import Recovery
from tensorbroker.wire import header, multipart
from tensorbroker.wire.layout import parse
from tests.fuzz import shapes, volumes
from tests.fuzz.tape import Packed, Tape, pack
from tests.fuzz.world import World


class Target:
    def __init__(self, folder):
        self.outcomes, self.inputs = Counter(), []
        self._files = volumes.make(folder)
        self._parts = {file: list(map(_parts, file.records)) for file in self._files}

    def feed(self, data):
        self.inputs, tape = [data], Tape(data)
        mode, file = tape.byte(), tape.pick(self._files)
        forged = mode & 1
        spoilt = self._forge(file, tape) if forged else file.data
        for _ in range(0 if forged else 1 + tape.byte() % 3):
            spoilt = tape.damage(spoilt)
        file.write(spoilt)
        # Recovery costs many scans. The sum keeps its share fixed, however the fuzzer comes to favour it.
        if sum(data) % 16:
            self._scan(file, spoilt, forged)
        else:
            _note_stop(file, tape)
            self._recover(file, salvage=bool(mode & 2))

    def close(self):
        for file in self._files:
            file.close()

    def _forge(self, file, tape):
        parts = self._parts[file]
        start = tape.byte() % len(parts)
        (meta, payload, _), rest = parts[start], [draft for *_, draft in parts[start + 1 :]]
        how = tape.byte() % 8
        if how == 0:
            return file.with_records(start, rest)
        if how == 1:  # any record of any file, in addition
            return file.with_records(start, [tape.pick(self._parts[tape.pick(self._files)])[2], parts[start][2], *rest])
        if how == 2:
            payload = tape.damage(payload)
        data = tape.damage(pack(meta)) if how == 3 else pack(tape.mutate(meta) if how > 3 else meta)
        return file.with_records(start, [volumes.draft(data, payload), *rest])

    def _scan(self, file, spoilt, forged):
        end, flawed = 0, False
        try:
            for found in scan(file.path):
                assert end <= found.offset <= len(spoilt), "the reader went backwards, or past the end"
                if isinstance(found, Record):
                    end = found.offset + found.size
                    assert forged or spoilt[found.offset : end] == file.data[found.offset : end], "damage passed"
                else:
                    flawed = True
        except tb.Error:  # a newer format
            flawed = True
        assert forged or flawed or file.data.startswith(spoilt), "damage went unreported"
        self.outcomes["scanned, flawed" if flawed else "scanned, whole"] += 1

    def _recover(self, file, salvage):
        for other in self._files:
            if other is not file and other.root == file.root:
                other.write(other.data)
        world = World()
        try:
            recovery = Recovery(file.root, world.engine, 0, salvage=salvage)
        except tb.Error:
            self.outcomes["not recovered"] += 1
            return
        for found in recovery.volumes:
            for receipt in found.receipts:
                world.sessions.remember(0, *receipt)
        for resource in world.resources():
            _serve(world, resource)
        world.end()
        self.outcomes["salvaged" if any(found.damage for found in recovery.volumes) else "recovered"] += 1


def _note_stop(file, tape):
    """Now and then the folder says that its broker stopped cleanly, and how long this file was."""
    (path := file.root / clean_stop.NAME).unlink(missing_ok=True)
    if tape.rarely(3):
        logs = [[file.path.parent.name, file.path.suffix, int(file.path.stem), len(file.data)]]
        meta = {"type": "stopped", "logs": tape.mutate(logs) if tape.rarely(2) else logs, "values": []}
        path.write_bytes(FILE_HEADER + b"".join(volumes.draft(pack(meta), b"").encode(len(FILE_HEADER))))


def _parts(record):
    """A record's map with its layouts opened up, its payload, and both as a draft."""
    meta = {**record.header, "values": [[_opened(value.layout), value.size] for value in record.values]}
    meta |= {name: _opened(meta[name]) for name in ("schema", "tuple_names") if meta.get(name)}
    payload = shapes.joined(bytes(frame) for value in record.values for frame in value.frames)
    return meta, payload, volumes.draft(pack(meta), payload)


def _opened(data):
    return data and Packed(msgpack.unpackb(data, strict_map_key=False))


def _serve(world, resource):
    header.pack(resource.stats(0))
    where = {"namespace": resource.namespace.name, "kind": resource.kind, "resource": resource.name}
    reply = inspection.peek(world.engine, {**where, "start": 0, "count": 8})
    header.pack({**reply.result, "values": multipart.split(reply.values, bool)[0]})
    if not isinstance(resource, Table):
        assert all(parse(value.layout, shapes.LIMITS).size == value.size for value in reply.values)
        header.dumps(list(resource.items.runs) if resource.kind == "queue" else [])
    elif resource.choices and (contents := resource.storage):
        slots = resource.selector.draw(8, 0.4, contents.first, contents.end)[0]
        assert ((slots - contents.first) % contents.ring.slots < len(contents)).all(), "it drew an item that is gone"
