"""Reads a data folder back into the core. It changes nothing on disk, and leaves any repair to `repair.py`."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorbroker._errors import Error, Invalid, LimitExceeded, quote
from tensorbroker.core.budget import FIRST_OVERHEAD
from tensorbroker.core.engine import Engine
from tensorbroker.core.removals import Removal
from tensorbroker.core.resource import Resource
from tensorbroker.journal import clean_stop, folder
from tensorbroker.journal.keyed import KeyedRecovery
from tensorbroker.journal.log import File, Files
from tensorbroker.journal.records import Flaw, Record, scan
from tensorbroker.journal.table import TableRecovery
from tensorbroker.journal.weights import WeightsRecovery
from tensorbroker.protocol import KINDS, settings
from tensorbroker.wire import Header

FINISHED, REMOVED, GONE = "finished:", "removed:", "gone:"  # The keys in the broker's own volume start with these.

Receipt = tuple[str, int, float, Header]
Contents = KeyedRecovery | TableRecovery
"""All that differs by kind on disk. Recovery gives it each `begin` record and each record of data, and then restores
its `entries`. It can then `open` the logs, on the files that were read or in a new volume."""

CONTENTS: dict[str, Any] = dict.fromkeys((folder.OWN, *KINDS), KeyedRecovery)
CONTENTS |= {"replay": TableRecovery, "weights": WeightsRecovery}


@dataclass
class Found:
    """One volume, as it was read. It has no `contents` until a record identifies it."""

    path: Path
    resource: Resource | None = None  # The broker's own volume has none.
    contents: Contents | None = None
    files: Files = field(default_factory=dict)
    receipts: list[Receipt] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)


class _Superseded(Exception):
    """The volume is garbage: it was deleted or replaced, or never got its first record."""


class Recovery:
    """What a folder held. Making one fills the engine, and raises at the first damage unless `salvage` is set."""

    def __init__(self, path: Path, engine: Engine, now: float, *, salvage: bool) -> None:
        self.volumes: list[Found] = []
        self.garbage: list[Path] = []
        self.torn: list[str] = []
        self._engine, self._now, self._salvage = engine, now, salvage
        self._removed: set[str] = set()
        engine.context.recovering = True
        try:
            self._ends = clean_stop.read(path)
            for volume in folder.volumes(path):
                self._read(Found(volume))
        except OSError as error:
            raise Error(f"cannot read {error.filename}: {error.strerror}") from None
        engine.end_recovery()

    def _read(self, found: Found) -> None:
        kind, origin = folder.kind_and_origin(found.path)
        self._engine.context.skip_origins(origin)
        suffixes = CONTENTS[kind].SUFFIXES
        try:
            if found.path.name in self._removed:
                raise _Superseded
            if self._salvage:  # The first record, which identifies the volume, may be among those lost.
                for header in _beginnings(found.path, suffixes):
                    with self._blaming(found, found.path, 0):
                        self._identify(found, header)
            for suffix in suffixes:
                self._replay(found, suffix)
            self._require_all_logs(found)
            if not (found.contents or found.damage):  # The crash came before the volume's first record.
                raise _Superseded
        except _Superseded:
            self.garbage.append(found.path)
            return
        with self._blaming(found, found.path, 0):
            self._restore(found)
        self.volumes.append(found)

    def _replay(self, found: Found, suffix: str) -> None:
        paths = folder.log_files(found.path, suffix)
        files, oldest, newest = found.files.setdefault(suffix, []), 0, 0
        for number, path in paths.items():
            if files and number != files[-1].number + 1:
                self._missing(found, files[-1].number + 1, suffix)
            files.append(File(number))
            for record in self._records(found, files[-1], path, last=number == next(reversed(paths))):
                with self._blaming(found, path, record.offset):
                    oldest = max(oldest, int(record.header.get("oldest", 0)))
                    newest = max(newest, int(record.header.get("newest", 0)))
                    self._apply(found, files[-1], record, suffix)
        if oldest and files[0].number > oldest:
            self._missing(found, oldest, suffix)
        ended, size = self._ends.get((found.path.name, suffix), (0, 0))
        if (last := max(paths, default=0)) < max(newest, ended):
            self._missing(found, last + 1 if last else ended, suffix)
        elif ended and last == ended and (cut := paths[last].stat().st_size) < size:
            self._damaged(found, paths[last], cut, f"the file had {size:,} bytes of records when the broker stopped")

    def _require_all_logs(self, found: Found) -> None:
        """A volume's logs are made one after the other, and all of them before its first record of data."""
        main, *others = found.files
        for other in others:
            if found.files[other] and not found.files[main]:
                self._damaged(found, found.path / f"*{main}", 0, "the file is missing")
            if not found.files[other] and any(file.records for file in found.files[main]):
                self._damaged(found, found.path / f"*{other}", 0, "the file is missing")

    def _records(self, found: Found, file: File, path: Path, *, last: bool) -> Iterator[Record]:
        closed = False
        for record in scan(path):
            if not isinstance(record, Flaw):
                file.size, closed = record.offset + record.size, record.header.get("type") == "end"
                yield record
            elif record.at_tail and last:
                size = path.stat().st_size - record.offset
                self.torn.append(f"{path} has a torn tail of {size:,} bytes at offset {record.offset}")
            elif not (record.at_tail and closed):  # A torn second `end` is no damage, since it holds no data.
                closed = True
                self._damaged(found, path, record.offset, record.reason)
        if not (closed or last):
            self._damaged(found, path, file.size, "the file ends early")

    def _apply(self, found: Found, file: File, record: Record, suffix: str) -> None:
        header = record.header
        if header["type"] == "begin":
            self._identify(found, header)
            if header["file"] != file.number or suffix != ".log":  # A recycled file's receipts are out of date.
                return
            found.receipts.clear()  # A `begin` lists all the receipts that are still open.
        elif header["type"] in ("end", "retire", "stop"):
            return
        elif found.contents is None:
            raise Invalid("no record says whose data this is")
        else:
            found.contents.apply(file, record, may_skip=self._salvage and bool(found.damage))
        for client, request_id, patience, result in header.get("receipts", ()):
            checked = settings.text("client", client), settings.integer("id", request_id, least=-(1 << 62))
            found.receipts.append((*checked, float(patience), dict(result)))

    def _identify(self, found: Found, begin: Header) -> None:
        kind, origin = folder.kind_and_origin(found.path)
        if found.contents is None:
            if begin.get("replaces") and (found.path.parent / Path(begin["replaces"]).name).exists():
                raise _Superseded  # The salvage that wrote this volume was cut short.
            if kind in KINDS:
                namespace = self._engine.namespace(settings.text("namespace", begin["namespace"]))
                if (kind, settings.text("name", begin["name"])) in namespace.resources:
                    raise _Superseded
                passed = settings.checked(kind, begin["settings"])
                found.resource = namespace.create(kind, begin["name"], passed, self._now)
                found.resource.origin = origin
            elif any(volume.contents for volume in self.volumes):  # The broker has a newer volume of its own.
                raise _Superseded
            found.contents = CONTENTS[kind](found.resource, self._engine.context.limits)
        if found.resource is not None and begin.get("finished"):
            found.resource.finished = True
        found.contents.begin(begin)

    def _restore(self, found: Found) -> None:
        if found.resource is not None:
            found.resource.occupy()  # It has a volume, even if a salvage finds that its entries make no sense.
        context, entries = self._engine.context, found.contents.entries() if found.contents else {}
        if found.resource is not None:
            before = found.resource.account.bytes
            found.resource.restore(entries, self._now)
            # A folder that the first release opened under this limit must still open, though it counted less.
            values = (value for entry in entries.values() for value in entry.values)
            counted = sum(value.size + len(value.layout) + FIRST_OVERHEAD for value in values)
            counted += sum(len(key) for key in entries if isinstance(key, str))
            context.budget.credit += found.resource.account.bytes - before - counted
            return
        removals = []
        for key, entry in ((str(key), entry) for key, entry in entries.items()):
            if key.startswith(FINISHED):
                self._engine.namespace(key.removeprefix(FINISHED)).finished = True
            elif key.startswith(GONE):
                removals.append((settings.integer("a tick", entry.info), Removal(*json.loads(key.removeprefix(GONE)))))
            else:
                self._removed.add(key.removeprefix(REMOVED))
        for tick, removal in sorted(removals, key=lambda pair: pair[0]):
            context.removals.add(removal, tick)
            context.skip_origins(tick)

    @contextlib.contextmanager
    def _blaming(self, found: Found, path: Path, offset: int) -> Iterator[None]:
        """Reports an error as damage, since a record that passes its checksum may still make no sense."""
        try:
            yield
        except _Superseded:
            raise
        except LimitExceeded as error:
            raise LimitExceeded(f"the data in {found.path} does not fit this broker: {error}") from None
        except Exception as error:
            reason = str(error) if isinstance(error, Error) else quote(error)
            self._damaged(found, path, offset, f"the record makes no sense ({reason})")

    def _missing(self, found: Found, number: int, suffix: str) -> None:
        self._damaged(found, found.path / f"{number:08}{suffix}", 0, "the file is missing")

    def _damaged(self, found: Found, path: Path, offset: int, reason: str) -> None:
        found.damage.append(f"{path} is damaged at offset {offset}: {reason}")
        if not self._salvage:
            raise Error(f"{found.damage[-1]}. Nothing was changed; --salvage keeps all that can be read")


def _beginnings(volume: Path, suffixes: tuple[str, ...]) -> Iterator[Any]:
    for path in (path for suffix in suffixes for path in folder.log_files(volume, suffix).values()):
        for record in scan(path):
            if isinstance(record, Record) and record.header.get("type") == "begin":
                yield record.header
