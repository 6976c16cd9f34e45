"""Lets another thread do long work without starving the loop.

A thread that computes holds the GIL for 5 ms at a time, and the loop gives the GIL up in every call on a socket, so the
loop would all but stop. Such a thread therefore rests as long as it works.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_SPELL = 0.002


def with_rests(items: Iterable[T]) -> Iterator[T]:
    rested = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - rested > _SPELL:
            time.sleep(_SPELL)
            rested = time.perf_counter()
