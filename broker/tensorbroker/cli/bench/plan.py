"""The load that was asked for, and when each part of it is due."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

TABLE, WEIGHTS = "transitions", "policy"
BATCH_SIZE = 512
PUBLISH_SECONDS = 3
PATIENCE = 60.0  # A broker that is reachable may leave one call waiting for so many seconds.

_CONNECTIONS_PER_PROCESS = 250


@dataclass(frozen=True)
class LoadPlan:
    connections: int
    rate: float
    seconds: float
    data: str
    insert_size: int
    capacity: int
    batches: float
    weights_mb: float

    @property
    def processes(self) -> int:
        """How many processes the actors share."""
        few = min(self.connections, os.cpu_count() or 1, 4)
        return max(few, math.ceil(self.connections / _CONNECTIONS_PER_PROCESS))

    @property
    def versions(self) -> int:
        return math.ceil(self.seconds / PUBLISH_SECONDS) if self.weights_mb else 0


def paced(start: float, seconds: float, period: float, phase: float = 0.0) -> Iterator[int]:
    """Yields once a period, `phase` of a period in. A late caller catches up, but only until the time is over."""
    for beat in itertools.count():
        due, now = (beat + phase) * period, time.monotonic() - start
        if max(due, now) >= seconds:
            return
        time.sleep(max(due - now, 0))
        yield beat
