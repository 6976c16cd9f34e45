"""Large copies. One core cannot use all the bandwidth of memory, so they are shared with a second thread."""

import _thread
import contextlib
import functools
import threading
from collections.abc import Callable

from tensorbroker.wire.dtypes import Array

LARGE = 2 << 20  # A smaller copy ends before a thread has started.
PIECES = 8

Piece = Callable[[], object]


def share(pieces: list[Piece]) -> None:
    """Runs some functions that drop the GIL, and empties the list. Where the other cores are busy, it runs them all.

    The second thread lasts only for this call, so that forks and exits need not know of it. After an exception it may
    still finish one piece, which must therefore hold the memory that it writes.
    """
    helping, failed = threading.Lock(), list[Piece]()

    def take() -> Piece | None:
        with contextlib.suppress(IndexError):
            return pieces.pop()
        return None

    def assist() -> None:
        with helping:
            while piece := take():
                try:
                    piece()
                except Exception:  # The caller runs it again, and so meets the error itself.
                    failed.append(piece)

    try:
        with contextlib.suppress(RuntimeError):  # The process is exiting, or has no thread to spare.
            _thread.start_new_thread(assist, ())  # A `threading.Thread` would make the caller wait until it runs.
        while piece := take():
            piece()
    finally:
        pieces.clear()
    with helping:
        for piece in failed:
            piece()


def parts(count: int, most: int = PIECES) -> list[slice]:
    """So many rows, in runs of about equal length."""
    step = -(-count // most)
    return [slice(start, start + step) for start in range(0, count, step)]


def take_rows(source: Array, indices: Array, out: Array) -> None:
    """Fills `out`. The indices must be in range, since any mode of `take` that checks them goes through a buffer."""
    if out.nbytes < LARGE:
        source.take(indices, 0, out, "clip")
    else:
        share([functools.partial(source.take, indices[rows], 0, out[rows], "clip") for rows in parts(len(indices))])
