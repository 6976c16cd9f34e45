"""Keeps Python's garbage collector from stalling the loop, which it would for a second with a million keys."""

import gc
import sys
import time

_LONGEST = 0.01  # Seconds of CPU for one collection.


class Freezer:
    """Once a collection has been slow, the objects that survived it are left out of all later ones.

    They are still freed when their last reference goes. So nothing that lives long may be left in a cycle.
    """

    def __init__(self) -> None:
        self._began = 0.0

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 0:
            return
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > _LONGEST:
            gc.freeze()


def unpin_arenas() -> None:
    """Python returns an arena of small objects only once it is empty, and its own caches leave a few in each."""
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()
    gc.collect()  # This empties the lists of free tuples and dicts.
