"""The sizes that shape a message, and the limits that a broker announces to its clients."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields

from tensorbroker._errors import LimitExceeded

ALIGN = 64  # Every leaf and every frame starts at a multiple of this, counted from the start of its value.
SMALL = 64 << 10  # Leaves below this size are packed together, since each frame costs microseconds of Python.
CHUNK = 4 << 20  # The most data in one message. Larger values travel as several, so that no turn of a loop is long.
SHARED = 256 << 10  # Smaller values cross the socket faster than a segment can be lent and mapped.
DEEPEST = 200  # The most that `tree_depth` can be set to. Deeper walks would come near Python's limit on recursion.


def aligned(size: int) -> int:
    return (size + ALIGN - 1) & -ALIGN


@dataclass(frozen=True, slots=True)
class Limits:
    header_bytes: int = 16 << 20
    value_bytes: int = 64 << 30
    sample_bytes: int = 1 << 30
    tree_depth: int = 64
    leaves: int = 100_000
    name_length: int = 1024
    resources: int = 10_000
    clients: int = 16_000
    parked_requests: int = 1024

    def __hash__(self) -> int:
        return self.value_bytes  # Limits are part of the key of every cached layout, and a process sees few of them.

    @classmethod
    def announced(cls, limits: Mapping[str, int]) -> "Limits":
        """Ignores the limits that only a later broker knows."""
        return _interned(cls(**{field.name: limits[field.name] for field in fields(cls) if field.name in limits}))

    def check(self, limit: str, amount: int, what: str) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitExceeded(f"{what}: {amount:,} is over the broker's {limit} limit of {allowed:,}")


@functools.lru_cache(maxsize=64)
def _interned(limits: Limits) -> Limits:
    """One object for equal limits, which a cache then finds without comparing them."""
    return limits
