"""Copies rows of an array. One core cannot use all the bandwidth of memory, so a large copy is shared with a second."""

import concurrent.futures
import contextlib

from tensorbroker.wire.dtypes import Array

_LARGE = 2 << 20  # A smaller copy ends before a thread has woken.
_PIECES = 8

# Its thread starts with the first large copy.
_helper = concurrent.futures.ThreadPoolExecutor(1, "tensorbroker-gather")


def take_rows(source: Array, indices: Array, out: Array) -> None:
    """Fills `out`. The indices must be in range, since any mode of `take` that checks them goes through a buffer."""
    if out.nbytes < _LARGE:
        source.take(indices, 0, out, "clip")
        return
    step = -(-len(indices) // _PIECES)
    left = list(range(0, len(indices), step))

    def work() -> None:
        with contextlib.suppress(IndexError):  # No piece is left.
            while True:
                start = left.pop()
                source.take(indices[start : start + step], 0, out[start : start + step], "clip")

    helped = _helper.submit(work)
    work()
    if not helped.cancel():  # Where the other cores are busy, it has not begun.
        helped.result()
