"""Small, sound volumes for the journal's fuzzer to spoil, written by the journal itself."""

import contextlib
import os
import shutil

from tensorbroker.journal import folder
from tensorbroker.journal.backup import Backup
from tensorbroker.journal.backup_folder import FolderWriter
from tensorbroker.journal.journal import Journal
from tensorbroker.journal.records import FILE_HEADER, Draft, scan
from tensorbroker.journal.recovery import Recovery
from tests.fuzz import deltas, shapes
from tests.fuzz.actor import Actor
from tests.fuzz.tape import Packed, pack
from tests.fuzz.world import World


class LogFile:
    def __init__(self, path):
        self.path, self.root, self.data = path, path.parents[1], path.read_bytes()
        self.records = list(scan(path))
        self._file = path.open("r+b", buffering=0)

    def write(self, data):
        self._file.seek(0)
        self._file.write(data)
        self._file.truncate()

    def with_records(self, start, drafts):
        """Its bytes, with these drafts in place of its records from the one at index `start` on."""
        data = self.data[: self.records[start].offset] if self.records else FILE_HEADER
        for draft in drafts:
            data += b"".join(draft.encode(len(data)))
        return data

    def close(self):
        self._file.close()


def draft(meta, payload):
    """A record of any bytes at all, whose checksums will be valid."""
    empty = Draft.of({})
    return Draft(meta, [payload], empty.size - len(empty.meta) + len(meta) + len(payload))


def make(path):
    """Writes a data folder and a backup, gives each volume a folder of its own, and returns all their files."""
    _back_up(_write(path / "whole"), path / "backup")
    files = []
    for number, volume in enumerate(sorted([*folder.volumes(path / "whole"), *folder.volumes(path / "backup")])):
        moved = shutil.move(volume, path / str(number) / volume.name)
        files += map(LogFile, sorted(moved.iterdir()))
    return files


def _write(path):
    os.close(folder.claim(path))
    world, journal = World(), Journal(path, "never", lambda: None)
    context = world.dispatcher.context
    journal.resume(Recovery(path, world.engine, 0, salvage=False), context, None, 0)
    context.change_log = journal
    world.tell(b"a", Actor("a", "shared", world).hello())
    for number, (op, name, fields, data) in enumerate(_requests(world)):
        settings = shapes.SETTINGS.get(op.split(".")[0], {}).get(name, {})
        header = {"op": op, "id": number, "name": name, "settings": Packed(settings), **fields}
        world.tell(b"a", header, [data] if data else [])
        journal.turn()
    journal.close()
    replies = world.sessions.by_id["a"].replies
    assert len(replies) == number + 1 and not any("error" in reply.result for reply in replies.values()), replies
    return world


def _back_up(world, path):
    """Its tables have leaps, as those of a broker that was itself restored from a backup."""
    for table in world.resources():
        if table.kind == "replay":
            table.leaps.add(0, 4, 1000)
            table.leaps.add(0, 5, 2000)
    path.mkdir()
    backup, part = Backup(world.engine, world.sessions.by_id.values(), bool, lambda: None, 0), None
    with contextlib.closing(FolderWriter(path)) as writer:
        while not (part and part.result.get("last")):
            part = backup.next_part()
            writer.add(part.result, part.values)
        writer.finish()


def inserts(name):
    """The fields and the data of two inserts into the table of this name. The second is unpaced."""
    settings = shapes.SETTINGS["replay"][name]
    schema = shapes.RAGGED if "ragged" in settings else shapes.SCHEMA
    for first in 0, 3:
        data, sections = shapes.insert(pack(schema), pack(settings), 3, False, first, 0)
        fields = {"count": 3, "schema": Packed(schema), "sections": sections, "steps": "length" in settings}
        yield {**fields, "unpaced": bool(first), "values": [[b"", len(data), None]]}, data


def _requests(world):
    def find(*key):
        return world.engine.namespaces["shared"].resources[key]

    def carrying(*layouts, **fields):
        manifest, data = shapes.manifest_and_data([shapes.LAYOUTS[index] for index in layouts])
        return {"values": manifest, **fields}, data

    for name in shapes.SETTINGS["replay"]:
        for fields, data in inserts(name):
            yield "replay.insert", name, fields, data
    yield "replay.open", "plain", {"tuple_names": shapes.TUPLE_NAMES}, b""
    yield "store.add", "removed", {"key": "n", "amount": 1}, b""
    yield "store.delete", "removed", {}, b""
    data = shapes.joined([find("replay", "ranked").origin.to_bytes(8, "little"), bytes(8)])
    yield "replay.update", "ranked", {"count": 1, "values": [[b"", len(data), None]]}, data
    fields = {"count": 1, "schema": Packed(shapes.SCHEMA), "fields": [0], "values": [[b"", len(data), None]]}
    yield "replay.assign", "ranked", fields, data
    for index in 0, 1, 4:
        yield "queue.put", "dropping", *carrying(index, version=1)
    runs, manifest, data = shapes.runs([(shapes.LAYOUTS[2], 2, 0, 1), (shapes.LAYOUTS[1], 1, 8, None)])
    yield "queue.put", "dropping", {"runs": runs, "values": manifest}, data
    yield "queue.finish", "dropping", {}, b""
    yield "store.set", "default", *carrying(1, 5, keys=["k", "j"])
    yield "store.remove", "default", {"key": "k"}, b""
    yield "store.add", "default", {"key": "n", "amount": 1}, b""
    yield "weights.publish", "policy", *carrying(1, 0)
    for value in deltas.VERSIONS[0], deltas.value_of(deltas.sound(0, 1)), deltas.value_of(deltas.sound(1, 2)):
        base = None if value is deltas.VERSIONS[0] else find("weights", "policy").newest.stamp
        manifest, data = deltas.fields_of(value)
        yield "weights.publish", "policy", {"values": manifest, "base": base}, data
    yield "namespace.finish", "", {}, b""
