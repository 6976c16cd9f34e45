"""An ordered mapping for millions of keys. One dict of that size would stall the loop each time that it grew."""

import contextlib
import itertools
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_PART = 1 << 17


class ChainedDict(MutableMapping[K, V]):
    """Several dicts of bounded size. A new key joins the last, and a lookup tries each."""

    def __init__(self) -> None:
        self.parts: list[dict[K, V]] = [{}]
        self._snapshots: dict[object, list[dict[K, V]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[K]:
        return itertools.chain.from_iterable(self.parts)

    def __contains__(self, key: object) -> bool:
        return key in self._part_for(key)

    def __getitem__(self, key: K) -> V:
        return (self.parts[0] if len(self.parts) == 1 else self._part_for(key))[key]

    def __setitem__(self, key: K, value: V) -> None:
        part = self.parts[0] if len(self.parts) == 1 else self._part_for(key)
        if len(part) >= _PART and key not in part:
            self.parts.append(part := {})
        (self._unshared(part) if self._snapshots else part)[key] = value

    def __delitem__(self, key: K) -> None:
        part = self._unshared(self._part_for(key))
        del part[key]
        if not part:  # A dict keeps the table of its greatest size.
            self.parts = [each for each in self.parts if each] or [{}]

    def get(self, key: K, default: Any = None) -> Any:
        return (self.parts[0] if len(self.parts) == 1 else self._part_for(key)).get(key, default)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Iterator[tuple[K, V]]]:
        """The items as they are now, to be read at leisure. A part that changes meanwhile is copied first."""
        self._snapshots[token := object()] = parts = list(self.parts)
        try:
            yield itertools.chain.from_iterable(part.items() for part in parts)
        finally:
            del self._snapshots[token]

    def is_shared(self, part: dict[K, V]) -> bool:
        return any(part is each for parts in self._snapshots.values() for each in parts)

    def _unshared(self, part: dict[K, V]) -> dict[K, V]:
        if not (self._snapshots and self.is_shared(part)):
            return part
        copy = part.copy()
        self.parts = [copy if each is part else each for each in self.parts]
        return copy

    def _part_for(self, key: object) -> dict[K, V]:
        """The part that holds a key, or else the last."""
        for part in self.parts:
            if key in part:
                break
        return part
