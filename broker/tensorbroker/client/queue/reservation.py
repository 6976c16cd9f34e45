"""An item of a queue that is filled in place."""

from typing import Any

import numpy as np

from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.queue.puts import never_fits
from tensorbroker.wire import SHARED, Array, Value, codec, deferred


class Reservation:
    """The buffer behind `reserve`: a tree of views that the user fills, and that becomes a value without a copy.

    Only the shapes and dtypes of the arrays in `like` are read, so those on a device stay there.
    """

    def __init__(
        self, connection: Connection, buffers: Buffers, like: Any, max_bytes: int | None, deadline: float | None
    ) -> None:
        self._connection, self._limits = connection, connection.connected(deadline)
        model = codec.Flat(like, self._limits)
        self._layout = layout = model.layout
        if max_bytes is not None and layout.size > max_bytes:  # The user must not fill it for nothing.
            raise never_fits(layout.size, max_bytes)
        segment = connection.borrow(layout.size) if layout.size >= SHARED else None
        self._value = segment or Value(b"", layout.size, [buffers.take((layout.size,), np.dtype(np.uint8))])
        self._slots = codec.arrays_of(self._value, layout)
        for index, source in zip(layout.order, model.arrays, strict=True):
            if layout.leaves[index].kind not in ("numpy", "torch"):  # Such a leaf cannot be filled in place.
                self._slots[index][...] = source
        self.out = layout.build(list(map(codec.as_sent, layout.leaves, self._slots)))

    def seal(self) -> Value:
        """The value of `out` as it stands. Leaves that the user replaced, in place of filling them, are copied."""
        filled = codec.Flat(self.out, self._limits)
        if filled.layout.leaves == self._layout.leaves:
            pairs = zip((self._slots[index] for index in self._layout.order), filled.arrays, strict=True)
            replaced = [(slot, array) for slot, array in pairs if not _is_view(array, slot)]
            on_host = (array for _, array in replaced if isinstance(array, np.ndarray))
            if not any(np.may_share_memory(array, self._value.frames[0]) for array in on_host):
                for slot, array in replaced:
                    deferred.copy(array, slot)
                self._value.layout = filled.data
                return self._value
        return self._connection.snapshot(filled.data, filled.layout.size, filled.arrays)


def _is_view(array: Any, slot: Array) -> bool:
    return isinstance(array, np.ndarray) and array.__array_interface__ == slot.__array_interface__
