"""The broker's segments: created, lent, recycled and retired.

A segment is reused only when nobody can still see it. Where that cannot be known, because a holder was lost or has
forked, it is retired: its file is unlinked in place of being reused, and the mappings that remain stay valid.
"""

import hmac
import itertools
import logging
import math
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorbroker import _posix
from tensorbroker._errors import Invalid, log, quote
from tensorbroker.shm.folder import Folder
from tensorbroker.wire import Array, Value

_MAX_SEGMENTS = 16_384  # This is well below the kernel's limit on mappings.
_IDLE_SECONDS = 10.0
_PATCHERS_GRACE = 50.0  # A large model's versions come seldom, and fresh pages would take longer than the patching.

PATCHER = "patcher"  # This writer fills segments with versions that deltas make.


@dataclass(slots=True, eq=False)
class _Segment:
    path: Path
    size: int
    mapping: memoryview | None
    writer: str | None  # Whoever last filled the segment has its pages mapped already. None is the broker.
    allocated: bool
    retired: bool = False
    idle_since: float = 0.0


class Pool:
    """Every segment, lent or free. The loop's thread owns the pool; finalizers only append to `_returned`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.bytes = self.created = 0
        self._segments: dict[str, _Segment] = {}
        self._free: dict[int, list[_Segment]] = {}
        self._returned: deque[_Segment] = deque()
        self._names = itertools.count(1)
        self._janitor = ThreadPoolExecutor(1, "tensorbroker-janitor")  # Freeing a gigabyte takes 100 ms.
        self._warned = False
        self.folder: Folder | None = None
        try:
            self.folder = Folder()
        except OSError as error:
            self._warn(str(error))
        self.path = self.folder and str(self.folder.path)

    def stats(self) -> dict[str, int]:
        return {"segments": len(self._segments), "bytes": self.bytes, "created": self.created}

    def is_proved_by(self, nonce: object) -> bool:
        """Whether a client that sent this nonce can map our segments."""
        return self.folder is not None and isinstance(nonce, bytes) and hmac.compare_digest(nonce, self.folder.nonce)

    def borrow(self, size: int, writer: str | None, now: float) -> Value | None:
        """A value to fill, of at least `size` bytes, or None if there is no room. It never waits."""
        self._collect(now)
        step = 1 << max(size.bit_length() - 4, 12)  # Sizes within an eighth, or within a page, share a capacity.
        capacity = -(-size // step) * step
        try:
            segment = self._reuse(capacity, writer) or self._create(capacity, writer)
        except OSError as error:
            self._warn(str(error))
            return None
        assert segment.mapping is not None
        root = np.frombuffer(segment.mapping, np.uint8)
        weakref.finalize(root, self._returned.append, segment).atexit = False
        return Value(b"", size, [root[:size]], segment.path.name)

    def allocate(self, loan: Value) -> bool:
        """Supplies a loan's pages, as a client would before filling them. Any thread may make this slow call."""
        assert self.folder is not None and loan.segment is not None
        try:
            _posix.map_file(self.folder.path / loan.segment, allocate=True)
        except OSError as error:
            self._warn(str(error))
            return False
        _posix.map_pages(loan.frames[0].ctypes.data, loan.size)
        return True

    def retire(self, name: str) -> None:
        if segment := self._segments.get(name):
            segment.retired = True

    def trim(self, now: float) -> None:
        self._collect(now)
        self._discard_idle(before=now - _IDLE_SECONDS)

    def close(self) -> None:
        self._janitor.shutdown()
        if self.folder is not None:
            self.folder.remove()

    def _reuse(self, capacity: int, writer: str | None) -> _Segment | None:
        # A client allocates a segment's pages, off the loop, so the broker cannot count on them being there.
        free = [segment for segment in self._free.get(capacity, ())[-32:] if writer or segment.allocated]
        if not free:
            return None
        segment = next((segment for segment in reversed(free) if segment.writer == writer), free[-1])
        self._free[capacity].remove(segment)
        segment.writer = writer
        return segment

    def _create(self, capacity: int, writer: str | None) -> _Segment:
        if self.folder is None:
            raise OSError("there is none")
        if self._free and self._shortage(self.folder, capacity):
            self._discard_idle(before=math.inf)
            wait([self._janitor.submit(bool)], timeout=0.01)  # The janitor may free their room at once.
        if shortage := self._shortage(self.folder, capacity):
            raise OSError(shortage)
        path = self.folder.create(str(next(self._names)), capacity)
        try:
            mapping = _posix.map_file(path, allocate=writer is None)
        except OSError:
            path.unlink()
            raise
        segment = self._segments[path.name] = _Segment(path, capacity, mapping, writer, allocated=writer is None)
        self.bytes += capacity
        self.created += 1
        return segment

    def _shortage(self, folder: Folder, capacity: int) -> str | None:
        if self.bytes + capacity > self.limit or len(self._segments) >= _MAX_SEGMENTS:
            return f"{len(self._segments):,} segments already hold {self.bytes:,} bytes"
        return f"{folder.path.parent} has no room for {capacity:,} bytes" if capacity > folder.free_bytes() else None

    def _collect(self, now: float) -> None:
        while self._returned:
            segment = self._returned.popleft()
            if segment.retired:
                self._discard(segment)
            else:
                segment.idle_since = now + _PATCHERS_GRACE * (segment.writer == PATCHER)
                self._free.setdefault(segment.size, []).append(segment)

    def _discard_idle(self, before: float) -> None:
        for size, free in list(self._free.items()):
            while free and free[0].idle_since < before:
                self._discard(free.pop(0))
            if not free:
                del self._free[size]

    def _discard(self, segment: _Segment) -> None:
        del self._segments[segment.path.name]
        self.bytes -= segment.size
        self._janitor.submit(_destroy, segment)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            level = logging.WARNING if _posix.HAS_SHARED_MEMORY else logging.INFO
            log.log(level, "shared memory is unavailable (%s); large values go over the socket meanwhile", reason)


def _destroy(segment: _Segment) -> None:
    segment.mapping = None
    segment.path.unlink(missing_ok=True)


class Loans:
    """The segments that one connection has been lent, and how many times each. The loop's thread owns it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._held: dict[str, list[Array]] = {}

    def lend(self, value: Value) -> bool:
        assert value.segment is not None
        self._held.setdefault(value.segment, []).append(value.frames[0])
        return True

    def borrow(self, size: int, writer: str, now: float) -> str | None:
        """Lends a segment for the client to fill, if there is room for one."""
        loan = self._pool.borrow(size, writer, now)
        return loan.segment if loan and self.lend(loan) else None

    def attach(self, name: str, size: int) -> Array:
        """The bytes of a segment that the client has filled. Names are only looked up here, never opened."""
        for view in self._held.get(name, ()):  # A client that reads its own items also holds shorter views.
            if size <= len(view):
                return view[:size]
        raise Invalid(f"this client holds no segment {quote(name)} of {size:,} bytes")

    def take_back(self, released: list[str], retired: list[str]) -> None:
        """Ends one loan of each of these segments."""
        for name in self._held.keys() & retired:
            self._pool.retire(name)
        for name in released + retired:
            if name in self._held:
                self._held[name].pop()
                if not self._held[name]:
                    del self._held[name]

    def abandon(self) -> None:
        """The connection is gone, and its process may read its segments for ever."""
        for name in self._held:
            self._pool.retire(name)
        self._held.clear()
