"""The memory limit, which every resource draws on."""

from tensorbroker._errors import LimitExceeded
from tensorbroker.wire import Value

_OVERHEAD = 400  # Python's objects around one stored value take about so many bytes.


def footprint(value: Value) -> int:
    return value.size + len(value.layout) + _OVERHEAD


class Budget:
    """The bytes that are in use, of `max_memory`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.freed = False  # Bytes were given back since the engine last retried those who wait for memory.

    @property
    def free(self) -> int:
        return self.limit - self.used

    @property
    def spare(self) -> int:
        """The bytes that tables' images may grow into. They leave a tenth of the limit to the other resources."""
        return self.free - self.limit // 10

    def require(self, size: int, what: str) -> None:
        if size > self.free:
            raise LimitExceeded(
                f"{what} needs {size:,} bytes, but {max(self.free, 0):,} are left of max_memory {self.limit:,}"
            )

    def charge(self, size: int) -> None:
        """Takes bytes, or with a negative size gives them back."""
        self.used += size
        self.freed |= size < 0


class Account:
    """The bytes that one resource has taken from the budget. `owner` names that resource in messages."""

    def __init__(self, budget: Budget, owner: str) -> None:
        self.budget, self.owner, self.bytes = budget, owner, 0

    def charge(self, size: int) -> None:
        self.bytes += size
        self.budget.charge(size)
