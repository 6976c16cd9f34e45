"""Shared memory as the I/O thread sees it: proved afresh on each socket, and given up at the first failure."""

from collections.abc import Callable
from pathlib import Path

from tensorbroker._errors import log
from tensorbroker.client.read_cache import ReadCache
from tensorbroker.protocol import Call
from tensorbroker.shm.folder import read_nonce
from tensorbroker.shm.mappings import Mappings
from tensorbroker.wire import Frame, Header, Value


class SharedMemory:
    """The mappings and the cache of the current socket. The I/O thread replaces them, and any thread may use them."""

    def __init__(self, wanted: bool, wake: Callable[[], None]) -> None:
        self.mappings: Mappings | None = None
        self.read_cache: ReadCache | None = None
        self._wanted, self._wake = wanted, wake
        self._warned = False

    def begin(self, folder: str | None) -> bytes | None:
        """The nonce that proves to the broker that this process can map its segments, if it can."""
        nonce = read_nonce(Path(folder)) if folder and self._wanted else None
        if folder and nonce:
            self.mappings, self.read_cache = Mappings(Path(folder), self._wake), ReadCache(Path(folder))
        return nonce

    def end(self) -> None:
        """The broker retires all that a lost connection held, so there is nothing to give back."""
        if self.mappings is not None:
            self.mappings.close()
        self.mappings = self.read_cache = None

    def fail(self, error: OSError) -> None:
        self._wanted = isinstance(error, FileNotFoundError)  # The broker retired it while this process was paused.
        if not self._wanted:
            self.warn(error)

    def warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning("shared memory is unavailable (%s); large values go over the socket meanwhile", error)

    def is_borrowed(self, value: Value) -> bool:
        return self.mappings is not None and self.mappings.lent(value)

    def attach(self, call: Call, name: str, size: int) -> Frame:
        if self.mappings is None:
            raise OSError("the broker sent a segment to a client that cannot map it")
        return self.mappings.open(name, size, private=call.private)

    def take_releases(self) -> Header:
        return self.mappings.take_releases() if self.has_releases and self.mappings else {}

    @property
    def has_releases(self) -> bool:
        return self.mappings is not None and bool(self.mappings.released)
