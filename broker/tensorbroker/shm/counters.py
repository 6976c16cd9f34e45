"""Counters of the changes to stores' keys, in shared memory, by which a client knows that what it has read still holds.

The broker bumps a key's counter before it acknowledges a write. Keys share counters, which at worst costs a reader a
round trip. A key's mark is its counter plus the first one, which is bumped to void every mark at once.
"""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from tensorbroker import _posix
from tensorbroker.shm.folder import Folder

_NAME = "counters"
_SLOTS = 16_381


class Counters:
    """The broker's side, which its loop owns. The file is made for the first reader who asks."""

    def __init__(self, folder: Folder | None = None) -> None:
        self._folder = folder
        self._counts: memoryview | None = None

    def marks(self, salt: int, keys: list[str]) -> list[tuple[int, int]] | None:
        """Each key's slot and mark, or None if there is no shared memory for them."""
        if self._counts is None and self._folder is not None:
            folder, self._folder = self._folder, None
            try:
                path = folder.create(_NAME, 8 * (_SLOTS + 1))
                folder.hold(path)
                self._counts = _map(path)
            except OSError:
                return None
        if (counts := self._counts) is None:
            return None
        return [(slot := 1 + (hash(key) ^ salt) % _SLOTS, counts[slot] + counts[0]) for key in keys]

    def bump(self, salt: int, keys: Iterable[str]) -> None:
        if (counts := self._counts) is not None:
            for key in keys:
                counts[1 + (hash(key) ^ salt) % _SLOTS] += 1

    def bump_all(self) -> None:
        if self._counts is not None:
            self._counts[0] += 1


class CounterView:
    """A client's side. It never changes, so any thread may use it. Making one may raise OSError."""

    def __init__(self, folder: Path) -> None:
        self.counts = _map(folder / _NAME)
        self._file = os.open(folder / _NAME, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file).atexit = False

    def is_kept_up(self) -> bool:
        """Whether the broker lives. One that was killed bumps nothing, and the socket may not have told of it yet."""
        return _posix.is_locked(self._file)


def _map(path: Path) -> memoryview:
    return _posix.map_file(path, allocate=True).cast("B").cast("Q")
