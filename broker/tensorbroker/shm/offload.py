"""A thread that copies large values into segments, patches them and frees them, since each would stall the loop."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tensorbroker import _posix
from tensorbroker._errors import Error, fresh, log, quote
from tensorbroker.shm.pool import PATCHER, Pool
from tensorbroker.wire import SHARED, Frame, Limits, Value, delta
from tensorbroker.wire.delta import Delta

HEAVY = 64 << 20  # Freeing a value of this size takes several milliseconds.

Work = Callable[[], None]
Patched = Callable[[Value | Error, float], None]
Patch = Callable[[Value, Sequence[Delta], Limits, float, Patched], None]
"""Makes a new value from a base and some deltas. Its last argument gets the outcome, and the time."""


def patch_at_once(base: Value, deltas: Sequence[Delta], limits: Limits, now: float, then: Patched) -> None:
    """The `Patch` of a core that has no loop."""
    then(_patched(base, deltas, limits, None), now)


def _patched(base: Value, deltas: Sequence[Delta], limits: Limits, loan: Value | None) -> Value | Error:
    try:
        return delta.apply(base, deltas, limits, into=loan)
    except Error as error:
        return fresh(error)  # Its traceback would pin both values.
    except Exception as error:
        log.exception("a delta could not be applied")
        return Error(f"a delta could not be applied: {quote(error)}")


class Offloader:
    """The values being copied, and the frames to be freed. The loop's thread owns both, and `post` calls it back."""

    def __init__(self, pool: Pool, post: Callable[[Work], None]) -> None:
        self._pool, self._post = pool, post
        self._moving: dict[Value, list[Work]] = {}
        self._freed_later: weakref.WeakKeyDictionary[Value, tuple[list[Frame], weakref.finalize[..., Value]]]
        self._freed_later = weakref.WeakKeyDictionary()
        self._dead: deque[list[Frame]] = deque()
        self._thread = ThreadPoolExecutor(1, "tensorbroker-offload")

    def move(self, value: Value, now: float, then: Work) -> bool:
        """Makes a value lie in a segment, for all the clients of this host to map. `then` follows, even on failure.

        Returns False if there is nothing to wait for: the value lies there already, is too small, or there is no room.
        """
        if value not in self._moving:
            loan = None if value.segment or value.size < SHARED else self._pool.borrow(value.size, "offloader", now)
            if loan is None:
                return False
            self._moving[value] = []
            self._thread.submit(self._copy, value, loan)
        self._moving[value].append(then)
        return True

    def patch(self, base: Value, deltas: Sequence[Delta], limits: Limits, now: float, then: Patched) -> None:
        """A `Patch` whose result lies in a segment if there is room, which saves it a `move` and its fresh pages."""
        size, base = deltas[-1].whole_size, base.pinned()
        loan = self._pool.borrow(size, PATCHER, now) if size >= SHARED else None

        def work() -> None:
            outcome = _patched(base, deltas, limits, loan if loan and self._pool.allocate(loan) else None)
            self._post(lambda: done(outcome))

        def done(outcome: Value | Error) -> None:
            if isinstance(outcome, Value) and outcome.size >= HEAVY and not outcome.segment:
                self.free_off_loop(outcome, outcome.frames)
            then(outcome, time.monotonic())

        self._thread.submit(work)

    def free_off_loop(self, value: Value, frames: Sequence[Frame]) -> None:
        """Holds on to some of a value's frames until the value dies, and then frees them off the loop."""
        if value not in self._freed_later:
            held: list[Frame] = []
            self._freed_later[value] = held, weakref.finalize(value, self._dead.append, held)
        self._freed_later[value][0].extend(frames)

    def sweep(self) -> None:
        while self._dead:
            self._thread.submit(_free, self._dead.popleft())

    def trim_heap(self) -> None:
        self._thread.submit(_posix.trim_heap)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _copy(self, value: Value, loan: Value) -> None:
        filled = None
        try:
            if self._pool.allocate(loan):
                value.copy_to(0, loan.frames[0])
                filled = loan
        finally:
            self._post(lambda: self._moved(value, filled))

    def _moved(self, value: Value, loan: Value | None) -> None:
        if loan is not None:
            value.relocate(loan)
            if value in self._freed_later:
                self._freed_later.pop(value)[1]()
        for then in self._moving.pop(value):
            then()


def _free(frames: list[Frame]) -> None:
    while frames:  # Frames go one at a time, so that the loop gets the GIL in between.
        frames.pop()
