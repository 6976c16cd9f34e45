"""What `tb.connect` was told. It is all that a connection needs to be made again in another process."""

import math
import numbers
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tensorbroker._errors import Invalid, quote
from tensorbroker.net.address import Address
from tensorbroker.net.keys import ClientKey
from tensorbroker.protocol import GRACE
from tensorbroker.protocol.settings import Place
from tensorbroker.wire import Header


@dataclass(frozen=True)
class Options:
    token: str  # Every copy of one client has the same token.
    address: Address
    namespace: str
    name: str | None
    key: ClientKey | None
    timeout: float
    shm: bool
    numpy: bool
    shard: Place | None = None  # It is set if the client lists several brokers.

    def introduction(self) -> Header:
        """The fields of a hello that say who this process is."""
        script = Path(sys.argv[0]).name.encode(errors="replace").decode() if sys.argv else ""
        return {
            "namespace": self.namespace,
            "name": self.name or f"{script[:100] or 'python'}-{os.getpid()}",
            "host": socket.gethostname() or "unknown",
            "pid": os.getpid(),
            "patience": self.timeout,
            "shard": self.shard,
        }


def seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise Invalid(f"timeout must be a number of seconds, at least 0, or None, not {quote(timeout)}")
    return float(timeout)


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + seconds(timeout)


def is_long_past(deadline: float | None) -> bool:
    """Whether work that nothing holds up must stop too. It gets a little longer, so that `timeout=0` can succeed."""
    return deadline is not None and time.monotonic() > deadline + GRACE / 2
