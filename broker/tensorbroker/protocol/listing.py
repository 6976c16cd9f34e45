"""A whole store as the values of one reply. Neither its keys nor the manifest of so many values would fit a header.

It comes in blocks, each of which the broker can make in one short step. A block is two values with no layout. The first
is msgpack, `[keys, forms]`. The second has the bytes of the small entries end to end, and the form of each is
`[layout, size]`. Any other entry follows as a value of its own, and its form says whether it is a live buffer.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorbroker.wire import SMALL, Frame, Value, aligned, codec, header
from tensorbroker.wire.value import packed

Entry = tuple[Value, Any, bool]  # A value, its revision, and whether it is a live buffer.


def block(keys: Sequence[str], entries: Sequence[Entry]) -> list[Value]:
    """With no entries, it lists the keys alone."""
    forms: list[Any] = []
    frames: list[Frame] = []
    apart, size = [], 0
    for value, _, live in entries:
        if live or value.size >= SMALL:
            forms.append(live)
            apart.append(value)
        else:
            forms.append((value.layout, value.size))
            frames += value.frames if value.size else ()
            size = aligned(size) + value.size if value.size else size
    index = header.dumps((keys, forms))
    return [Value(b"", len(index), [index]), Value(b"", size, list(packed(frames))), *apart]


def keys_in(values: Sequence[Value]) -> list[str]:
    return [key for index in values[::2] for key in _read_index(index)[0]]


def entries_in(values: Sequence[Value]) -> Iterator[tuple[str, Value]]:
    """Each key with its value, in memory of its own."""
    rest = iter(values)
    for index in rest:
        small, offset = next(rest), 0
        for key, form in zip(*_read_index(index), strict=True):
            if isinstance(form, bool):
                yield key, codec.copied(next(rest)) if form else next(rest)
                continue
            layout, size = form
            small.copy_to(offset, data := np.empty(size, np.uint8))
            offset += aligned(size)
            yield key, Value(layout, size, [data])


def _read_index(index: Value) -> Any:
    return header.loads(codec.copied(index).frames[0].tobytes(), "a store's listing")
