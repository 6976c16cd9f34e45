"""One version of some weights, a tensor at a time."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from tensorbroker._errors import Error
from tensorbroker.client.connection import Connection
from tensorbroker.client.weights.download import Download
from tensorbroker.client.weights.load import select
from tensorbroker.wire import flat_bytes
from tensorbroker.wire.dtypes import STORAGE
from tensorbroker.wire.layout import parse
from tensorbroker.wire.tagged import leaf_paths
from tensorbroker.wire.tree import dotted


class NamedTensors:
    """An iterator of `(name, tensor)`, and a context manager. Made by `subscriber.named_tensors`."""

    def __init__(
        self, connection: Connection, download: Download, only: tuple[str, ...] | None, taken: Callable[[], None]
    ) -> None:
        """`taken` is called as the last tensor is handed over."""
        self._close = weakref.finalize(self, download.close)
        self._close.atexit = False
        self._connection, self._download, self._taken = connection, download, taken
        try:
            self.version: int = download.stamp[1]
            """The version that the tensors are of."""
            self.meta: Any = connection.decode(download.meta())
            """What was published with it."""
            self._layout = layout = parse(download.layout, connection.status.limits)
            tree = layout.tree
            names: dict[int, list[str]] = defaultdict(list)
            if only is not None:
                tree = select(tree if isinstance(tree, dict) else layout.build([None] * len(layout.leaves)), only)
            for path, index in leaf_paths(tree):
                if layout.leaves[index].kind in ("numpy", "torch"):
                    names[index].append(dotted(path))
        except BaseException:
            self._close()
            raise
        self._left = [(name, index) for index in layout.order for name in names[index]][::-1]
        self._tied: Any = None  # The next name is another for this tensor.
        self._is_reading = False

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self

    def __next__(self) -> tuple[str, Any]:
        if not self._left:
            self.close()
            raise StopIteration
        if self._is_reading:  # To go on, or to stop quietly, would pass a part off as the whole.
            raise Error(f"this iterator was interrupted in version {self.version}; call named_tensors again")
        self._is_reading = True
        name, index = self._left[-1]
        try:
            tensor = self._read(index) if self._tied is None else self._tied
        except BaseException:
            self._close()
            raise
        self._left.pop()
        self._tied = tensor if self._left and self._left[-1][1] == index else None
        if not self._left:
            self._close()
            self._taken()
        self._is_reading = False
        return name, tensor

    def close(self) -> None:
        """Lets go of the version. The tensors that were taken stay valid."""
        self._left, self._tied = [], None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _read(self, index: int) -> Any:
        leaf = self._layout.leaves[index]
        array = np.empty(leaf.shape, STORAGE[leaf.dtype])
        self._download.read(self._layout.offsets[index], flat_bytes(array))
        return self._connection.revive(leaf, array)
