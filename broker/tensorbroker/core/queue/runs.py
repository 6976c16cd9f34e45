"""A run is consecutive items of one form that have the same history, kept as the rows that they arrived in.

A run is cut wherever its items part ways, and is never joined again. An item with no form is a run of one.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.resource import declared
from tensorbroker.protocol import Request, Session
from tensorbroker.protocol.operations import LARGEST_BLOCK, MOST_ITEMS
from tensorbroker.wire import CHUNK, SMALL, Frame, Limits, Value
from tensorbroker.wire.form import form_of

Consumer = tuple[Session, int | None]

_ENTRY_TYPES = {(form, int, int, version) for form in (bytes, NoneType) for version in (int, NoneType)}


@dataclass(slots=True, eq=False)
class Run:
    value: Value  # This is the one item if there is no form, and else a block of rows that other runs may share.
    form: bytes | None
    count: int
    start: int  # The first row lies at this offset.
    stride: int
    size: int  # Each item counts for so many bytes against `max_bytes`.
    version: int | None
    id: int = 0  # This is the first item's, and the others count on from it.
    since: float = 0.0  # It was admitted at this time.
    deliveries: int = 0
    holder: Consumer | None = None
    grant: int = 0  # It was last in the batch with this number.

    @classmethod
    def of(cls, value: Value, version: int | None) -> "Run":
        # The layout holds the data of some items, such as a list.
        return cls(value, None, 1, 0, value.size, max(value.size, len(value.layout)), version)

    @property
    def nbytes(self) -> int:
        return self.count * self.stride

    def cut(self, count: int) -> "Run":
        """Gives up the first items, as a run of their own. Nobody may hold it."""
        first = Run(self.value, self.form, count, self.start, self.stride, self.size, self.version)
        first.id, first.since, first.deliveries = self.id, self.since, self.deliveries
        self.id, self.count, self.start = self.id + count, self.count - count, self.start + count * self.stride
        return first

    def rows(self) -> Frame:
        return self.value.view(self.start, self.nbytes)

    def detach(self) -> None:
        """Moves the rows into memory of their own."""
        self.value, self.start = Value(b"", self.nbytes, [bytes(self.rows())]), 0

    def item(self, index: int, limits: Limits) -> Value:
        """One item as a value with a layout of its own."""
        if self.form is None:
            return self.value
        return form_of(self.form, limits).value(self.value.view(self.start + index * self.stride, self.stride))


def offered(request: Request, limits: Limits) -> deque[Run]:
    """The runs of a put, whether or not their bytes have arrived."""
    listed = request.args.get("runs")
    if listed is None:
        return deque([Run.of(declared(request, 1)[0], request.args.get("version"))])
    runs: deque[Run] = deque()
    total = 0
    for entry, value in zip(listed, declared(request, len(listed), trees=False), strict=True):
        is_listed = type(entry) is list and tuple(map(type, entry)) in _ENTRY_TYPES
        data, count, start, version = entry if is_listed else (None, 0, 0, None)
        if data is not None and count > 0 <= start:
            form = form_of(data, limits)
            if value.layout or not start + count * form.stride == value.size <= LARGEST_BLOCK:
                raise Invalid(f"a value of {value.size:,} bytes is not {count:,} rows of {form.stride:,} bytes")
            runs.append(Run(value, form.data, count, start, form.stride, max(form.layout.size, len(data)), version))
        elif (data, count, start) == (None, 1, 0) and value.layout:
            runs.append(Run.of(value, version))
        else:
            raise Invalid(f"a run must be [form, count, start, version], not {quote(entry)}")
        total += runs[-1].count
    if total > MOST_ITEMS:
        raise Invalid(f"one put takes up to {MOST_ITEMS:,} items, not {total:,}")
    return runs


def as_sent(batch: Sequence[Run], *, mapped: bool) -> tuple[list[Value], list[Any]]:
    """A reply's values, and for each its form, count and start. Neighbouring small runs of one form become one."""
    values: list[Value] = []
    listed: list[list[Any]] = []
    joined = bytearray()  # These rows, if there are any, are the last value's.
    for run in batch:
        value, size = run.value, run.nbytes
        if run.form is not None and size < SMALL:
            if not (joined and run.form == listed[-1][0] and len(joined) < CHUNK):
                values.append(Value(b"", 0, [joined := bytearray()]))
                listed.append([run.form, 0, 0])
            joined += run.rows()
            values[-1].size, listed[-1][1] = len(joined), listed[-1][1] + run.count
            continue
        start, joined = 0, bytearray()
        if run.form is not None and value.segment and mapped:  # A segment can only be lent from its beginning.
            start, value = run.start, Value(b"", run.start + size, [value.frames[0][: run.start + size]], value.segment)
        elif run.form is not None:
            value = Value(b"", size, [run.rows()])
        values.append(value)
        listed.append([run.form, run.count, start])
    return values, listed
