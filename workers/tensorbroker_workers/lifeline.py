"""Notices a rank's death while the main thread can't.

A collective on a GPU does not fail when a rank dies: it waits, and the main thread waits for it where no signal
reaches. So a thread in each rank keeps in touch with the others through a gloo group of their own, which does fail.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

BEAT_SECONDS = 0.5
STUCK_BEATS = 6  # An update that lasts so many beats after a rank has gone will never end.


class Lifeline:
    """Calls `give_up`, on its own thread, if a rank has gone and `updating` stays true. Every rank must make one."""

    def __init__(self, updating: Callable[[], bool], give_up: Callable[[], None], timeout: timedelta) -> None:
        self._updating, self._give_up = updating, give_up
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lifeline", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(STUCK_BEATS * BEAT_SECONDS)  # The thread may be waiting for a rank that is frozen.

    def _watch(self) -> None:
        self._wait_for_a_rank_to_go()
        beats = 0
        while not self._closing.wait(BEAT_SECONDS):
            beats = beats + 1 if self._updating() else 0
            if beats == STUCK_BEATS:
                self._give_up()

    def _wait_for_a_rank_to_go(self) -> None:
        leaving = torch.tensor(0)
        with contextlib.suppress(RuntimeError):  # Gloo raises this when a rank has died.
            while not leaving:
                leaving.fill_(self._closing.wait(BEAT_SECONDS))
                dist.all_reduce(leaving, dist.ReduceOp.MAX, self._group)
