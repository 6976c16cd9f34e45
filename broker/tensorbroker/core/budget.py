"""The memory limit, which every resource draws on."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from tensorbroker._errors import LimitExceeded
from tensorbroker.wire import Value

_OVERHEAD, _JOURNAL_OVERHEAD = 540, 300  # Python's objects around one stored value, and in a journal's index of it.
FIRST_OVERHEAD = 400  # The first release counted this for both.

UPLOAD = "upload"


class Budget:
    """The bytes that are in use, of `max_memory`."""

    name = "max_memory"

    def __init__(self, limit: int, *, journal: bool = False) -> None:
        self.limit = limit
        self.overhead = _OVERHEAD + _JOURNAL_OVERHEAD * journal
        self.used = 0
        self.held: Counter[str] = Counter()  # These are the used bytes by kind of resource, and those of uploads.
        self.credit = 0  # So many bytes beyond the limit are allowed to data that an older release counted lower.
        self.set_aside = 0  # The next version of every weights needs so many bytes, which are not counted as used.
        self.caches: dict[Callable[[], None], None] = {}  # Each gives back bytes that only saved someone time.
        self.freed = False  # Bytes were given back since the engine last retried those who wait for memory.
        self.starved: dict[Any, None] = {}  # These resources wait for bytes that others hold.
        self._vacated = self._least_vacated = 0
        self._credited_room = math.inf  # The credit never leaves more than this free.

    def __str__(self) -> str:
        return f"{self.name} {self.limit:,}"

    @property
    def whole(self) -> "Budget":
        """The broker's budget, of which this one may be only a part."""
        return self

    @property
    def free(self) -> int:
        return self.limit + self.credit - self.used

    def spare(self, share: int, *, for_weights: bool = True) -> int:
        """The bytes for what grows until it is stopped. It leaves one `share` of the limit, and room for weights."""
        return self.free - max(self.limit // share, self.set_aside * for_weights)

    def tightest(self, room: Callable[["Budget"], int]) -> "Budget":
        """This budget or the whole, whichever it is that leaves so little `room`."""
        return self

    def keep_aside(self, size: int) -> None:
        """Sets more bytes aside for weights, or with a negative size fewer."""
        self.set_aside += size

    def fix_credit(self) -> None:
        """Keeps the credit only if the data needs it. It then shrinks as that data goes."""
        self.credit *= self.used > self.limit
        self._credited_room = max(self.free, 0)

    def footprint(self, value: Value) -> int:
        return value.size + len(value.layout) + self.overhead

    def require(self, size: int, what: str, leeway: int = 0) -> None:
        if size > max(self.free + leeway, 0):
            for give_back in list(self.tightest(lambda budget: budget.free).caches):
                give_back()
        if size > max(self.free + leeway, 0):
            limit = self.tightest(lambda budget: budget.free)
            raise LimitExceeded(f"{what} needs {size:,} bytes, but {max(self.free, 0):,} are left of {limit}")

    def charge(self, size: int, kind: str, *, fresh: bool = False) -> None:
        """Takes bytes, or with a negative size gives them back. `fresh` ones come from the system, not the heap."""
        self.used += size
        self.held[kind] += size
        if size < 0:
            self.freed = True
            self._vacated -= size
            if self.credit:
                self.credit = int(max(min(self.credit, self.used - self.limit + self._credited_room), 0))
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

    def __init__(self, budget: Budget, owner: str, kind: str = "") -> None:
        self.budget, self.owner, self.bytes, self._kind = budget, owner, 0, kind

    def charge(self, size: int, *, fresh: bool = False) -> None:
        self.bytes += size
        self.budget.charge(size, self._kind, fresh=fresh)
