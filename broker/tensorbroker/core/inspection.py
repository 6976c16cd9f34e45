"""Looking at a broker's data. It creates nothing, consumes nothing, and moves no limiter and no counter."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.engine import Engine
from tensorbroker.core.queue import Queue
from tensorbroker.core.replay.selectors import Prioritized
from tensorbroker.core.replay.storage import Storage
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Resource
from tensorbroker.core.store import Store
from tensorbroker.core.weights import Weights
from tensorbroker.images.codec import section_sizes
from tensorbroker.protocol.server_session import Reply
from tensorbroker.protocol.settings import integer
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import CHUNK
from tensorbroker.wire.value import Value, flat_bytes, span

_PERCENTILES = 0, 1, 10, 50, 90, 99, 100
_SURVEYED = 100_000  # priorities: of a larger table, so many at random
_PAGE = 1000  # entries


def survey(engine: Engine, now: float) -> Reply:
    resources = (resource for namespace in engine.namespaces.values() for resource in namespace.resources.values())
    return Reply({"resources": [_describe(resource, now) for resource in resources]})


def peek(engine: Engine, args: Header) -> Reply:
    """A page of one resource, from the cursor `start`, with the cursor of the next."""
    namespace = engine.namespaces.get(args["namespace"])
    resource = namespace.resources.get((args["kind"], args["resource"])) if namespace else None
    if resource is None:
        raise Invalid(f"namespace {quote(args['namespace'])} has no {quote(args['kind'])} {quote(args['resource'])}")
    start, count = integer("start", args["start"], least=0), integer("count", args["count"])
    if isinstance(resource, Table):
        return _rows(resource, start, count)
    return _page(itertools.islice(_entries(resource, start), min(count, _PAGE)))


def _describe(resource: Resource, now: float) -> dict[str, Any]:
    stats = resource.stats(now)
    described = {"namespace": resource.namespace.name, "kind": resource.kind, "name": resource.name}
    described |= {key: stats[key] for key in ("size", "version", "fields") if key in stats}
    extra: dict[str, Any] = {"bytes": stats.get("stored_bytes", resource.bytes), "settings": resource.settings}
    if isinstance(resource, Table) and (storage := resource.storage):
        if len(storage) <= _SURVEYED:
            numbers = np.arange(storage.first, storage.end)
        else:
            numbers = np.random.default_rng().integers(storage.first, storage.end, _SURVEYED)
        if (priorities := _priorities(storage, numbers)) is not None:
            found = np.percentile(priorities, _PERCENTILES).tolist()
            extra["priorities"] = {f"p{rank}": value for rank, value in zip(_PERCENTILES, found, strict=True)}
    return described | extra


def _priorities(storage: Storage, numbers: Array) -> Array | None:
    sampler = storage.sampler
    if not isinstance(sampler, Prioritized):
        return None
    with np.errstate(over="ignore"):
        priorities: Array = sampler.tree.leaves.take(numbers % storage.ring.slots) ** (1 / sampler.alpha)
    return priorities.clip(max=np.finfo(float).max)


def _rows(table: Table, start: int, count: int) -> Reply:
    storage = table.storage
    if not storage or start >= storage.end:
        return Reply({"count": 0})
    start, most = max(start, storage.first), max(1, CHUNK // (storage.schema.item_bytes + 16))
    numbers = np.arange(start, min(start + min(count, most), storage.end))
    columns, groups = storage.rows(numbers % storage.ring.slots)
    priorities = _priorities(storage, numbers)
    arrays = [
        numbers + table.origin,
        *([] if priorities is None else [priorities]),
        *columns,
        *itertools.chain(*groups),
    ]
    result = {"count": len(numbers), "next": start + len(numbers), "schema": storage.schema.data}
    value = Value(b"", span(arrays), [flat_bytes(array) for array in arrays])
    return Reply({**result, "settings": table.settings, "sections": section_sizes(groups)}, [value])


def _entries(resource: Resource, start: int) -> Iterator[tuple[int, str, Value]]:
    """Each entry's cursor, label and value."""
    if isinstance(resource, Queue):
        yield from ((item.id, str(item.id), item.value) for item in resource.items.values() if item.id >= start)
    elif isinstance(resource, Store):
        entries = itertools.islice(enumerate(resource.entries.items()), start, None)
        yield from ((index, key, entry.value) for index, (key, entry) in entries)
    elif isinstance(resource, Weights):
        yield from list(zip(range(2), ("data", "meta"), resource.newest.values, strict=False))[start:]


def _page(entries: Iterable[tuple[int, str, Value]]) -> Reply:
    labels: list[str] = []
    values: list[Value] = []
    cursor = size = 0
    for cursor, label, value in entries:  # noqa: B007
        labels.append(label)
        values.append(value)
        if (size := size + value.size) >= CHUNK:
            break
    return Reply({"count": len(values), "next": cursor + 1, "labels": labels}, values)
