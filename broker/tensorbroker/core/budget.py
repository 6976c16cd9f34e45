"""The memory limit, which every resource draws on."""

from tensorbroker._errors import LimitExceeded
from tensorbroker.wire import Value

_OVERHEAD, _JOURNAL_OVERHEAD = 540, 300  # Python's objects around one stored value, and in a journal's index of it.
FIRST_OVERHEAD = 400  # The first release counted this for both.


class Budget:
    """The bytes that are in use, of `max_memory`."""

    def __init__(self, limit: int, *, journal: bool = False) -> None:
        self.limit = limit
        self.overhead = _OVERHEAD + _JOURNAL_OVERHEAD * journal
        self.used = 0
        self.transient = 0  # So many of the used bytes will come back by themselves: queues' items, and uploads.
        self.set_aside = 0  # The next version of every weights needs so many bytes, which are not counted as used.
        self.freed = False  # Bytes were given back since the engine last retried those who wait for memory.
        self._vacated = self._least_vacated = 0

    @property
    def free(self) -> int:
        return self.limit - self.used

    def spare(self, share: int) -> int:
        """The bytes for what grows until it is stopped. It leaves room for weights, and one `share` of the limit."""
        return self.free - max(self.limit // share, self.set_aside)

    def footprint(self, value: Value) -> int:
        return value.size + len(value.layout) + self.overhead

    def require(self, size: int, what: str, leeway: int = 0) -> None:
        if size > max(self.free + leeway, 0):
            raise LimitExceeded(
                f"{what} needs {size:,} bytes, but {max(self.free, 0):,} are left of max_memory {self.limit:,}"
            )

    def charge(self, size: int, *, transient: bool = False, fresh: bool = False) -> None:
        """Takes bytes, or with a negative size gives them back. `fresh` ones come from the system, not the heap."""
        self.used += size
        self.transient += size * transient
        if size < 0:
            self.freed = True
            self._vacated -= size
        elif self._vacated and not fresh:
            self._vacated = max(self._vacated - size, 0)
            self._least_vacated = min(self._least_vacated, self._vacated)

    def is_worth_trimming(self) -> bool:
        """Whether much of the heap has lain unused ever since the last call. If so, the caller must trim it."""
        if worth := self._least_vacated > min(self.limit // 16, 16 << 20):
            self._vacated = 0
        self._least_vacated = self._vacated
        return worth


class Account:
    """The bytes that one resource has taken from the budget. `owner` names that resource in messages."""

    def __init__(self, budget: Budget, owner: str) -> None:
        self.budget, self.owner, self.bytes = budget, owner, 0
        self.transient = False

    def charge(self, size: int, *, fresh: bool = False) -> None:
        self.bytes += size
        self.budget.charge(size, transient=self.transient, fresh=fresh)
