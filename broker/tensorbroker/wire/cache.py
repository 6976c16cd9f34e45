"""A cache that is bounded in bytes, for what is worked out from large layouts."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tensorbroker._limits import SMALL

T = TypeVar("T")


class SizedCache(Generic[T]):
    """Keeps the results used last, up to `capacity` bytes. `size_of` gives the bytes of a result and of its key.

    Any thread may use it. It has no lock and no running total, so neither a fork nor Ctrl-C can leave it broken.
    """

    def __init__(self, capacity: int, size_of: Callable[[T], int]) -> None:
        self._capacity, self._size_of = capacity, size_of
        self._entries: dict[Hashable, tuple[T, int]] = {}  # The entry that was used longest ago comes first.

    def get(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """The result of `make(*arguments)`."""
        if entry := self._entries.pop(arguments, None):
            self._entries[arguments] = entry
            return entry[0]
        result = make(*arguments)
        size = max(self._size_of(result), SMALL)  # The floor bounds the number of entries, which `_trim` visits.
        if size <= self._capacity:
            self._entries[arguments] = result, size
            self._trim()
        return result

    def _trim(self) -> None:
        entries = self._entries.copy()
        excess = sum(size for _, size in entries.values()) - self._capacity
        for key, (_, size) in entries.items():
            if excess <= 0:
                break
            self._entries.pop(key, None)
            excess -= size
