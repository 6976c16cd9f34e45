"""Keeps Python's garbage collector from stalling the loop, which it would for a second with a million keys."""

import gc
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
