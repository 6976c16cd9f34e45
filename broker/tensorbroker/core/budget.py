"""The memory limit, which every resource draws on."""

from tensorbroker._errors import LimitExceeded
from tensorbroker.wire.value import Value

_OVERHEAD = 400  # Python's objects around one stored value


def footprint(value: Value) -> int:
    return value.size + len(value.layout) + _OVERHEAD


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.freed = False  # since those who wait for memory last looked

    @property
    def free(self) -> int:
        return self.limit - self.used

    @property
    def spare(self) -> int:
        """What frames may grow into. They leave a tenth of the limit to queues, weights and stores."""
        return self.free - self.limit // 10

    def require(self, size: int, what: str) -> None:
        if size > self.free:
            raise LimitExceeded(
                f"{what} needs {size:,} bytes, but {max(self.free, 0):,} are left of max_memory {self.limit:,}"
            )

    def take(self, size: int) -> None:
        self.used += size

    def give(self, size: int) -> None:
        self.used -= size
        self.freed = True
