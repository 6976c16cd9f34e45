"""A client's view of the broker's segments, for as long as one connection lasts.

What users receive is mapped privately, afresh each time, so that their writes reach no one else. What the client
itself fills or copies from is mapped shared and kept, since faulting pages in costs more than copying them.
"""

import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensorbroker import _posix
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.value import Value

_KEPT = 64
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


_posix.around_fork(before=_count_fork)


class Mappings:
    """Any thread may call these methods: each step is one atomic operation on a dict or a deque."""

    def __init__(self, folder: Path, wake: Callable[[], None]) -> None:
        self._folder, self._wake = folder, wake
        self._kept: dict[str, memoryview] = {}
        self._roots: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self.released: deque[tuple[str, bool]] = deque()  # each segment, and whether it must be retired

    def open(self, name: str, size: int, *, private: bool) -> Array:
        """A lent segment's bytes. The loan ends when the last view of them dies."""
        try:
            mapping = _posix.map_file(self._path(name), private=True) if private else self._shared(name)
        except OSError:
            self.released.append((name, True))
            raise
        root = np.frombuffer(mapping, np.uint8)
        self._roots[id(root)] = root
        weakref.finalize(root, self._release, name, _forks).atexit = False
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
        for index, name in enumerate(reversed(list(self._kept))):
            if index >= _KEPT or not self._path(name).exists():
                self._kept.pop(name, None)

    def close(self) -> None:
        self._kept.clear()

    def _shared(self, name: str) -> memoryview:
        mapping = self._kept.pop(name, None)
        if mapping is None:
            self.prune()
            mapping = _posix.map_file(self._path(name), allocate=True)
        self._kept[name] = mapping
        return mapping

    def _path(self, name: str) -> Path:
        if not name.isdecimal():
            raise OSError(f"{name!r} is not the name of a segment")
        return self._folder / name

    def _release(self, name: str, forks: int) -> None:
        self.released.append((name, forks != _forks))  # a child forked during the loan may still be reading
        self._wake()
