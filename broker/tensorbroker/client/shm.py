"""Shared memory as the I/O thread sees it: proved afresh on each connection, and given up at the first failure."""

import logging
from collections.abc import Callable
from pathlib import Path

from tensorbroker.protocol.client_session import Call
from tensorbroker.shm.folder import read_nonce
from tensorbroker.shm.mappings import Mappings
from tensorbroker.wire.header import Header
from tensorbroker.wire.value import Frame, Value

log = logging.getLogger("tensorbroker")


class SharedMemory:
    def __init__(self, wanted: bool, wake: Callable[[], None]) -> None:
        self.mappings: Mappings | None = None
        self.relayed = False  # the segments are a relay's, which has them for weights alone
        self._wanted, self._wake = wanted, wake
        self._warned = False

    def begin(self, folder: str | None) -> bytes | None:
        """The nonce that proves to the broker that we can map its segments, if we can."""
        nonce = read_nonce(Path(folder)) if folder and self._wanted else None
        if folder and nonce:
            self.mappings = Mappings(Path(folder), self._wake)
        return nonce

    def end(self) -> None:
        """The broker retires all that a lost connection held, so there is nothing to give back."""
        if self.mappings is not None:
            self.mappings.close()
        self.mappings = None

    def fail(self, error: OSError) -> None:
        self._wanted = isinstance(error, FileNotFoundError)  # retired while this process was paused
        if not self._wanted:
            self.warn(error)

    def warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning("shared memory is unavailable (%s); large values go over the socket meanwhile", error)

    def is_leased(self, value: Value) -> bool:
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
