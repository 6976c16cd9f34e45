"""What there is to inspect: a running broker, or a stopped one's folder, read into memory as a broker would."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorbroker._errors import Error, Invalid
from tensorbroker.client.client import connect
from tensorbroker.client.replay.scan import Page
from tensorbroker.config.options import available_memory
from tensorbroker.core import inspection
from tensorbroker.core.budget import Budget
from tensorbroker.core.engine import Engine
from tensorbroker.core.resource import Context
from tensorbroker.journal import folder, records
from tensorbroker.journal.recovery import Recovery
from tensorbroker.protocol.steps import LAST
from tensorbroker.wire import DEEPEST, EXOTIC, Array, Header, Leaf, Limits, Value, codec, ragged
from tensorbroker.wire.dtypes import STORAGE
from tensorbroker.wire.tree import flatten

Resource = dict[str, Any]

_ANY = Limits(value_bytes=1 << 60, tree_depth=DEEPEST, leaves=1 << 30, resources=1 << 30)


class Field(NamedTuple):
    """A leaf of an entry, or a page of a table's column."""

    path: tuple[str, ...]
    data: Any


class _StoredLeaf:
    """A leaf as it is stored, so that no dtype needs torch."""

    def __init__(self, leaf: Leaf, array: Array) -> None:
        self.suffix = _suffix(leaf)
        self.data = codec.as_numpy(leaf, array) if leaf.kind in ("str", "bytes") else array


class Inspected(Protocol):
    def survey(self, namespace: str | None) -> list[Resource]:
        """All the resources that may be seen. It raises if those of `namespace` may not."""

    def check(self) -> dict[str, Any]: ...

    def close(self) -> None: ...

    def _peek(self, args: Header) -> tuple[Header, Sequence[Value]]: ...

    def pages(self, resource: Resource, count: int) -> Iterator[list[Field]]:
        """The resource's first `count` items or entries."""
        args = {"namespace": resource["namespace"], "kind": resource["kind"], "resource": resource["name"], "start": 0}
        while count > 0:
            page, values = self._peek({**args, "count": count})
            if not page["count"]:
                return
            yield list(_distinct(_columns(page, values[0]) if "schema" in page else _leaves(page, values)))
            args["start"], count = page["next"], count - page["count"]


class Running(Inspected):
    def __init__(self, address: str | None, key: str | None, timeout: float) -> None:
        self._client = connect(address, name="tensorbroker inspect", key=key, timeout=timeout, shm=False)
        self._connection = self._client._connector.connection

    def survey(self, namespace: str | None) -> list[Resource]:
        return list(self._connection.call({"op": "broker.survey", "namespace": namespace}).result["resources"])

    def check(self) -> dict[str, Any]:
        journal = self._client.stats()["broker"]["journal"]
        if journal is None:
            raise Invalid("this broker has no --data-dir, so there are no checksums to check")
        path = Path(journal["path"])
        if not (path / folder.MARKER).exists():
            raise Invalid(f"--check reads {path}, so it must run on the broker's host, as the broker's user")
        damage = []
        for volume in folder.volumes(path):
            for files in folder.log_files(volume, ".log"), folder.log_files(volume, ".pri"):
                for number, file in files.items():
                    # The broker goes on writing: a flaw counts only if it is still there at a second look.
                    if _flaws(file, number == max(files)):
                        damage += _flaws(file, number == max(files))
        return {"damage": damage, "torn": []}

    def close(self) -> None:
        self._client.close()

    def _peek(self, args: Header) -> tuple[Header, Sequence[Value]]:
        call = self._connection.call({"op": "broker.peek", **args})
        return call.result, call.received


class Stopped(Inspected):
    def __init__(self, path: Path) -> None:
        folder.require_format(path)
        if folder.is_claimed(path):
            raise Error(f"a broker is using {path}; inspect it with --connect, and its files with --check")
        self._engine = Engine(Context(_ANY, Budget(available_memory()), _never, time.time()))
        self._recovery = Recovery(path, self._engine, 0.0, salvage=True)

    def survey(self, namespace: str | None) -> list[Resource]:
        return list(inspection.survey(self._engine, 0.0))

    def check(self) -> dict[str, Any]:
        damage = [flaw for found in self._recovery.volumes for flaw in found.damage]
        return {"damage": damage, "torn": self._recovery.torn}

    def close(self) -> None:
        self._engine.namespaces.clear()

    def _peek(self, args: Header) -> tuple[Header, Sequence[Value]]:
        reply = inspection.peek(self._engine, args)
        return reply.result, [codec.copied(value) for value in reply.values]


def _never(*_: object) -> Value:
    raise AssertionError("inspection draws no samples")


def _flaws(path: Path, is_newest: bool) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        flaws = (flaw for flaw in records.scan(path) if isinstance(flaw, records.Flaw))
        return [f"{path} is damaged at offset {at}: {why}" for at, why, at_tail in flaws if not (at_tail and is_newest)]
    return []


def _columns(header: Header, value: Value) -> list[Field]:
    page = Page.read(header, value, _ANY)
    info = {"ids": page.ids, "priorities": page.priorities}
    if page.marks is not None:
        info |= {"episodes": page.marks[:, 0], "last": page.marks[:, 1] & LAST > 0}
    fields = [Field((name,), array) for name, array in info.items() if array is not None]
    for (path, leaf), column in zip(page.codec.schema.fields.items(), page.expanded(), strict=True):
        name = "data", *map(str, path), *_suffix(leaf)
        if leaf.ragged:  # Without pickle, an array cannot hold values of several sizes.
            rows = np.frombuffer(b"".join(column), STORAGE[leaf.dtype]).reshape(-1, *leaf.shape[1:])
            lengths = np.array([len(data) // ragged.unit_of(leaf) for data in column])
            fields += Field((*name, "lengths"), lengths), Field((*name, "values"), rows)
        else:
            fields.append(Field(name, column))
    return fields


def _leaves(page: Header, values: Sequence[Value]) -> list[Field]:
    fields = []
    for label, value in zip(page["labels"], values, strict=True):
        for path, found in flatten(codec.decode(value, _ANY, _StoredLeaf)).items():
            suffix, data = (found.suffix, found.data) if isinstance(found, _StoredLeaf) else ((), found)
            fields.append(Field((label, *map(str, path), *suffix), data))
    return fields


def _distinct(fields: list[Field]) -> Iterator[Field]:
    """The keys 1 and "1" are spelled alike, so the later of two such paths gets a number."""
    taken = set()
    for field in fields:
        path, numbers = field.path, itertools.count(2)
        while path in taken:
            path = (*field.path, str(next(numbers)))
        taken.add(path)
        yield Field(path, field.data)


def _suffix(leaf: Leaf) -> tuple[str, ...]:
    """A dtype that NumPy lacks is given as its bits, under a name that says so."""
    return (f"{leaf.dtype}_bits",) if leaf.dtype in EXOTIC else ()
