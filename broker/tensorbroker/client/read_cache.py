"""What a client on the broker's host has read from stores. A key that has not changed is read again with no message."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensorbroker.shm.counters import CounterView
from tensorbroker.wire import SHARED, Limits, Value
from tensorbroker.wire.layout import Layout, parse

CAPACITY = 32 << 20  # Bytes, in each process and for each broker.

_OVERHEAD = 500
_LAYOUT_GROWTH = 32  # A parsed layout takes up to about so many times its bytes.


class Read(NamedTuple):
    slot: int
    mark: int
    revision: int
    layout: Layout | None  # This is None if the key is absent, or was only asked about.
    data: bytes


class ReadCache:
    """It lasts as long as one socket. Any thread may use it, since each step on a dict is atomic.

    Reads are kept in two generations, and the older is dropped whenever the newer has taken half of the capacity.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._view: CounterView | None = None
        self._new: dict[tuple[str, str], Read] = {}
        self._old: dict[tuple[str, str], Read] = {}
        self._added = 0

    def find(self, store: str, keys: Sequence[str]) -> list[Read] | None:
        """The reads of these keys, if every one of them still holds."""
        if (view := self._view) is None:
            return None
        found, counts, new = [], view.counts, self._new
        for key in keys:
            read = new.get((store, key)) or self._old.get((store, key))
            if read is None or counts[read.slot] + counts[0] != read.mark:
                return None
            found.append(read)
        return found if view.is_kept_up() else None

    def add(
        self, store: str, key: str, mark: Sequence[int], revision: int, value: Value | None, limits: Limits
    ) -> None:
        """Keeps a copy of a value, unless it is so large that a round trip is little beside its bytes."""
        if self._view is None:
            with contextlib.suppress(OSError):
                self._view = CounterView(self._folder)
        size = _OVERHEAD + len(store) + len(key) + (value.size + _LAYOUT_GROWTH * len(value.layout) if value else 0)
        if self._view is None or size > 2 * SHARED or (value and (value.segment or value.size >= SHARED)):
            return
        self._added += size
        if self._added > CAPACITY // 2:
            self._old, self._new, self._added = self._new, {}, size
        data = bytes(value.view(0, value.size)) if value and value.size else b""
        self._new[store, key] = Read(mark[0], mark[1], revision, parse(value.layout, limits) if value else None, data)
