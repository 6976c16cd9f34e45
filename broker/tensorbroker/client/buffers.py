"""Recycled buffers in this process's own memory. Faulting in fresh pages costs more than filling them."""

import functools
import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from tensorbroker.wire import SHARED, Array


@functools.cache
def expect_large_blocks() -> None:
    """Frees a large block. Until glibc has seen one, it returns each message's memory and faults it in again."""
    np.empty(30 << 20, np.uint8)


class Buffers:
    """Memory that no array uses any more. Any thread may call `take`, since each step on the deque is atomic."""

    def __init__(self, keep: int) -> None:
        self._free: deque[Array] = deque(maxlen=keep)

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An uninitialized array. Its memory comes back when its last view dies."""
        size = math.prod(shape) * dtype.itemsize
        if size < SHARED:
            return np.empty(shape, dtype)
        memory = self._reuse(size)
        root = np.frombuffer(memory.data, np.uint8)  # Given a memoryview, NumPy makes `root` every view's base.
        weakref.finalize(root, self._free.append, memory).atexit = False
        return root.view(dtype).reshape(shape)

    def _reuse(self, size: int) -> Array:
        for _ in range(len(self._free)):
            try:
                memory = self._free.pop()  # The newest is the likeliest to be in a cache still.
            except IndexError:  # Another thread took the last buffer.
                break
            if len(memory) == size:
                return memory
            self._free.appendleft(memory)
        return np.empty(size, np.uint8)
