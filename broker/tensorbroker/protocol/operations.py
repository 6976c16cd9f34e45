"""Every operation: the fields that its request must carry, and how the broker treats it.

The engine and the journal read these declarations, and know no operation by name. Unknown fields are tolerated.
A read-only key may use only an operation that is `harmless`. A key for some namespaces may use one of the broker's own
only if that is `filtered` or `in_own_namespace`.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import Header

Types = tuple[type, ...]

INT: Types = (int,)
NUMBER: Types = (int, float)
FLAG: Types = (bool, NoneType)
TEXT: Types = (str,)
LIST: Types = (list,)
BYTES: Types = (bytes,)

_RIDERS = "op", "name", "confirm", "release", "retire", "loaded", "count"  # Whoever reads these fields checks them.
_SHAPES = 256


def optional(types: Types) -> Types:
    return (*types, NoneType)


@dataclass(frozen=True, slots=True)
class Operation:
    fields: dict[str, Types] = field(default_factory=dict)
    write: bool = False  # It changes stored data, so it must not be repeated blindly. It counts on the writers' side.
    ordered: bool = False  # It waits for its client's earlier ordered requests to the resource, if equally `apart`.
    bulky: bool = False  # Its reply carries values, so it waits while its client has too many replies unconfirmed.
    finishes: bool = False  # It ends the namespace's run.
    removes: bool = False  # It removes the resource that it names, or with no name resets the namespace.
    only_unused: bool = False  # It removes the resource only if that has held nothing, and no other client uses it.
    frees: bool = False  # It only frees space, so a full disk does not refuse it.
    moot_if_absent: bool = False  # Its items went with their resource, so it succeeds at once if that is absent.
    holds_others: bool = True  # Other replies from its resource wait, as its own does, until its record is on disk.
    background: bool = False  # Its client goes on without the reply, so it loses nothing if that comes a little later.
    polls: bool = False  # Its client waits by asking again and again, which the stats count as waiting.
    watch_flag: str | None = None  # With this field set it is always parked, which the stats do not count as waiting.
    served_if: Callable[[Header], bool] | None = None  # The stats count it as served only if this holds of its header.
    items: Callable[[Any, Any], int] | None = None  # It moves so many items, given the request and its reply.
    harmless: bool = False  # It changes nothing that others would notice, if `core/read_only.py` lets it pass.
    draws: bool = False  # It is part of sampling, which moves a table's rate limiter and its seeded generator.
    filtered: bool = False  # It shows only what `Session.may_see`, and a `namespace` among its fields must be that too.
    in_own_namespace: bool = False  # It is of the broker, but serves only what a client does in its namespace.
    logged_as: str | None = None  # The log says that its client, with its key, has done this.
    _sound_shapes: set[tuple[Any, ...]] = field(default_factory=set)  # Headers of these fields and types have passed.

    def check(self, header: Header) -> None:
        """Raises unless the envelope's fields and the operation's own have the right types, and none is NaN."""
        given = header.values()
        shape = (*header, *map(type, given))
        if shape not in self._sound_shapes or (float in shape and any(map(operator.ne, given, given))):
            check_fields(header, ENVELOPE)
            check_fields(header, self.fields)
            if len(self._sound_shapes) < _SHAPES and header.keys() <= {*ENVELOPE, *self.fields, *_RIDERS}:
                self._sound_shapes.add(shape)


def _count(request: Any, reply: Any) -> int:
    return int(request.args["count"])


_fields = dict[str, Types]
_write = functools.partial(Operation, write=True, ordered=True)
_look = functools.partial(Operation, harmless=True)
_read = functools.partial(_look, bulky=True)
_removal = functools.partial(Operation, write=True, removes=True, logged_as="deleted")

MOST_ITEMS = 512  # One put carries at most so many items, since a journal records them one by one in a single turn.
MOST_BATCHES = 16  # One get takes at most so many batches.
LARGEST_BLOCK = 8 << 20  # One value of a put holds at most so many bytes of rows.

KINDS = ("replay", "queue", "store", "weights")

OPERATIONS: dict[str, Operation] = {
    "broker.stats": _look(_fields(namespace=optional(TEXT), offset=optional(INT), limit=optional(INT)), filtered=True),
    "broker.explain": _look(_fields(request=INT), filtered=True),
    "broker.survey": _look(filtered=True),
    "broker.peek": _read(_fields(namespace=TEXT, kind=TEXT, resource=TEXT, start=INT, count=INT), filtered=True),
    "broker.backup": _read(_fields(part=INT), filtered=True),
    "broker.lease": Operation(_fields(size=INT), in_own_namespace=True),
    "namespace.finish": Operation(finishes=True, logged_as="finished"),
    "namespace.reset": _removal(logged_as="reset"),
    **{f"{kind}.open": _look(_fields(schema=optional(BYTES))) for kind in KINDS},
    **{f"{kind}.delete": _removal() for kind in KINDS},
    "replay.discard": _removal(only_unused=True),
    **{f"{kind}.len": _look() for kind in ("replay", "queue", "store")},
    "replay.insert": _write(
        _fields(count=INT, schema=BYTES, prioritized=FLAG, sections=optional(LIST), floor=optional(INT), whole=FLAG)
        | _fields(continues=FLAG, steps=FLAG, unpaced=FLAG, apart=FLAG, heaviest=optional(LIST)),
        background=True,
        items=_count,
    ),
    "replay.update": Operation(_fields(count=INT), moot_if_absent=True, holds_others=False),
    "replay.assign": _write(
        _fields(count=INT, schema=BYTES, fields=LIST, apart=FLAG),
        moot_if_absent=True,
        served_if=lambda _: False,  # It must not pass for an actor's insert.
    ),
    "replay.scan": _read(
        _fields(start=INT, stop=optional(INT), count=INT, size=INT),
        moot_if_absent=True,
        served_if=lambda _: False,  # Nor must this pass for a learner's sample.
    ),
    "replay.sample": _read(_fields(count=INT, beta=NUMBER, ahead=optional(INT)), items=_count, draws=True),
    "replay.weigh": _look(polls=True, draws=True),
    "replay.draw": _read(
        _fields(count=INT, charge=INT, by_mass=FLAG, excess=optional(NUMBER), highest=optional(NUMBER)),
        items=_count,
        draws=True,
        served_if=lambda header: header["count"] > 0 or header["charge"] > 0,  # A learner that is held draws nothing.
    ),
    "queue.put": _write(_fields(version=optional(INT), runs=optional(LIST)), items=lambda request, _: request.applied),
    "queue.get": Operation(
        _fields(count=INT, consumer=optional(INT), runs=FLAG, max_wait=optional(NUMBER), waiting=FLAG)
        | _fields(batches=optional(INT), ack=optional(LIST)),
        bulky=True,
        items=lambda _, reply: len(reply.result["items"]),
    ),
    "queue.finish": Operation(write=True, frees=True, logged_as="finished"),
    "queue.settle": Operation(
        _fields(ack=optional(LIST), fail=optional(LIST), unused=optional(LIST), consumer=optional(INT), leave=FLAG),
        moot_if_absent=True,
    ),
    "store.set": _write(_fields(keys=LIST, revision=optional(INT))),
    "store.add": _write(_fields(key=TEXT, amount=NUMBER)),
    "store.remove": _write(_fields(key=optional(TEXT), revision=optional(INT)), frees=True),
    "store.share": _write(_fields(key=TEXT)),
    "store.get": _read(_fields(keys=LIST, wait=FLAG, cache=FLAG)),
    "store.keys": _look(_fields(key=optional(TEXT), cache=FLAG)),
    "store.list": _read(_fields(entries=FLAG)),
    "weights.claim": Operation(_fields(version=optional(INT), pending=optional(INT), size=INT)),
    "weights.publish": _write(_fields(version=optional(INT), claimed=FLAG, base=optional(LIST))),
    "weights.fetch": _read(
        _fields(have=optional(LIST), held=optional(LIST), min_version=INT, wait=FLAG, pushed=FLAG, notice=FLAG)
        | _fields(base=optional(LIST), stream=FLAG),
        watch_flag="notice",  # A relay keeps a fetch parked whether or not any of its clients waits.
    ),
}

ENVELOPE: dict[str, Types] = {
    "id": INT,
    "timeout": optional(NUMBER),
    "settings": optional(BYTES),
    "values": optional(LIST),
    "deferred": FLAG,
}

HELLO: dict[str, Types] = {
    "client": TEXT,
    "attempt": INT,
    "namespace": TEXT,
    "name": TEXT,
    "host": TEXT,
    "pid": INT,
    "patience": NUMBER,
    "open": LIST,
    "revision": optional(INT),
    "since": optional(INT),
}


def check_fields(header: Header, fields: dict[str, Types]) -> None:
    for name, types in fields.items():
        value = header.get(name)
        if type(value) not in types or (type(value) is float and math.isnan(value)):
            wanted = " or ".join("nil" if kind is NoneType else kind.__name__ for kind in types)
            raise Invalid(f"the field {name!r} must be {wanted}, not {quote(value)}")


def list_of(kind: type, header: Header, name: str) -> list[Any]:
    """A field that lists integers or strings, or is absent."""
    items = header.get(name)
    if items is None:
        return []
    if type(items) is not list or not {kind}.issuperset(map(type, items)):
        raise Invalid(f"the field {name!r} must be a list of {kind.__name__}, not {quote(items)}")
    return items
