"""Large copies that two threads share."""

import threading

import numpy as np
import pytest

from tensorbroker.wire import gather, span
from tensorbroker.wire.layout import place
from tensorbroker.wire.value import fill
from tests.helpers import PATIENCE


def test_two_threads_take_part_and_both_have_finished_on_return():
    both, done = threading.Barrier(2, timeout=PATIENCE), []
    gather.share([lambda: (both.wait(), done.append(threading.get_ident()))] * 2)
    assert len(set(done)) == 2


def test_the_caller_meets_an_error_of_the_second_threads():
    caller, failing = threading.get_ident(), threading.Event()
    blamed = []

    def piece():
        if threading.get_ident() != caller or blamed:
            blamed.append(threading.get_ident())
            failing.set()
            raise MemoryError

    with pytest.raises(MemoryError):
        gather.share([piece, lambda: failing.wait(PATIENCE) if threading.get_ident() == caller else piece()])
    assert blamed[0] != caller == blamed[-1]


def test_a_process_with_no_thread_to_spare_copies_alone(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(gather._thread, "start_new_thread", refuse)
    done = []
    gather.share([lambda: done.append(1)] * 3)
    assert done == [1] * 3


def test_a_large_value_is_filled_from_arrays_of_any_size_and_order():
    numbers = np.arange(3_000_006, dtype=np.int32)
    arrays = [
        numbers,
        numbers[:7],
        numbers[::-2],
        numbers.reshape(3, -1).T,
        numbers[None, ::3],
        np.broadcast_to(numbers[:1], 50_000),
        np.asarray(1.5),
        numbers[:0],
    ]
    out = np.zeros(span(arrays), np.uint8)
    fill(out, arrays)
    for offset, array in zip(place(array.nbytes for array in arrays)[0], arrays, strict=True):
        assert out[offset : offset + array.nbytes].tobytes() == array.tobytes()
