"""A client's view of the broker's segments, for as long as one connection lasts.

What users receive is mapped privately, so that their writes reach no one else. What the client itself fills or copies
from is mapped shared. Both kinds of mapping are kept, since faulting pages in costs more than copying them. A private
mapping is used again only if nobody wrote to it, since it would go on showing what was written.
"""

import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensorbroker import _posix
from tensorbroker.wire import Array, Header, Value

_KEPT = 256
_PRUNED = 0.1  # A new mapping has the kept ones looked over, but only once in so many seconds.
_POPULATED = 16 << 20  # A larger segment may be wanted only in part.
_KEPT_PRIVATE, _LARGEST_PRIVATE = 16, 64 << 20  # Private mappings may pin pages that a user wrote to.
_PRESENT_OR_SWAPPED, _OF_A_FILE = np.uint64(3 << 62), np.uint64(1 << 61)
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


_posix.around_fork(before=_count_fork)


class Mappings:
    """Kept mappings and ended loans. Any thread may use them: each step is atomic, on a dict or a deque."""

    def __init__(self, folder: Path, wake: Callable[[], None]) -> None:
        self._folder, self._wake = folder, wake
        self._kept: dict[str, memoryview] = {}
        self._private: dict[str, memoryview] = {}  # No user holds these mappings.
        self._pruned = -math.inf
        self._sees_writes: bool | None = None
        self._roots: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self.released: deque[tuple[str, bool]] = deque()  # The flag says that the segment must be retired.

    def open(self, name: str, size: int, *, private: bool) -> Array:
        """A lent segment's bytes. The loan ends when the last view of them dies."""
        try:
            mapping = self._map_private(name) if private else self._map_shared(name)
        except OSError:
            self.released.append((name, True))
            raise
        root = np.frombuffer(mapping, np.uint8)
        self._roots[id(root)] = root
        keep = mapping if private and len(mapping) <= _LARGEST_PRIVATE else None
        weakref.finalize(root, self._release, name, _forks, keep).atexit = False
        return root[:size]

    def lent(self, value: Value) -> bool:
        """Whether a value's segment was lent over this connection, not an earlier one."""
        return id(value.frames[0].base) in self._roots

    def take_releases(self) -> Header:
        fields: Header = {}
        while self.released:
            name, retire = self.released.popleft()
            fields.setdefault("retire" if retire else "release", []).append(name)
        return fields

    def prune(self) -> None:
        """Lets go of the segments that the broker has unlinked, whose memory a mapping would pin."""
        self._pruned = time.monotonic()
        for kept, most in (self._kept, _KEPT), (self._private, _KEPT_PRIVATE):
            for index, name in enumerate(reversed(list(kept))):
                if index >= most or not os.access(f"{self._folder}/{name}", os.F_OK):
                    kept.pop(name, None)

    def close(self) -> None:
        self._sees_writes = False
        self._kept.clear()
        self._private.clear()

    def _map_shared(self, name: str) -> memoryview:
        mapping = self._kept.pop(name, None)
        if mapping is None:
            if time.monotonic() - self._pruned > _PRUNED or len(self._kept) > 2 * _KEPT:
                self.prune()
            mapping = _posix.map_file(self._path(name), allocate=True, populate=_POPULATED)
        self._kept[name] = mapping
        return mapping

    def _map_private(self, name: str) -> memoryview:
        if self._sees_writes is None:  # A sandbox may have no page map, or one that shows no writes.
            trial = _posix.map_file(self._folder / "nonce", private=True)
            clean = _is_unwritten(trial)
            np.frombuffer(trial, np.uint8)[0] = 0
            self._sees_writes = clean and not _is_unwritten(trial)
        mapping = self._private.pop(name, None)
        if mapping is not None and _is_unwritten(mapping):
            return mapping
        return _posix.map_file(self._path(name), private=True)

    def _path(self, name: str) -> Path:
        if not name.isdecimal():
            raise OSError(f"{name!r} is not the name of a segment")
        return self._folder / name

    def _release(self, name: str, forks: int, mapping: memoryview | None) -> None:
        if mapping is not None and self._sees_writes:
            self._private[name] = mapping
            for oldest in list(self._private)[:-_KEPT_PRIVATE]:
                self._private.pop(oldest, None)
        self.released.append((name, forks != _forks))  # A child forked during the loan may still be reading.
        self._wake()


def _is_unwritten(mapping: memoryview) -> bool:
    """A write to a private mapping replaces the file's page with one of the process's own."""
    try:
        data = _posix.page_flags(np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping))
    except OSError:
        return False
    flags = np.frombuffer(data, np.uint64)
    return bool(data) and not (flags[flags & _OF_A_FILE == 0] & _PRESENT_OR_SWAPPED).any()
