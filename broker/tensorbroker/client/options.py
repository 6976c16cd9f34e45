"""What `tb.connect` was told. It is all that a connection needs to be made again in another process."""

import math
import numbers
import time
from dataclasses import dataclass

from tensorbroker._errors import Invalid, quote
from tensorbroker.net.address import Address
from tensorbroker.net.keys import ClientKey
from tensorbroker.protocol.settings import Place


@dataclass(frozen=True)
class Options:
    token: str  # shared by every copy of one client
    address: Address
    namespace: str
    name: str | None
    key: ClientKey | None
    timeout: float
    shm: bool
    numpy: bool
    shard: Place | None = None  # if the client lists several brokers

    @property
    def security(self) -> dict[str, bytes]:
        return self.key.socket_options() if self.key else {}


def seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise Invalid(f"timeout must be a number of seconds, at least 0, or None, not {quote(timeout)}")
    return float(timeout)


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + seconds(timeout)
