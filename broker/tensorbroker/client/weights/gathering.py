"""The snapshot of a tree of DTensors, on the first of their ranks. Only one tensor at a time is whole on a device."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import xxhash

from tensorbroker._errors import Invalid
from tensorbroker.client.connection import Connection
from tensorbroker.client.weights.ranks import Ranks, is_dtensor
from tensorbroker.wire import SHARED, Array, Value, codec, deferred, leaves
from tensorbroker.wire.tree import Path, map_leaves, name_of


class Gathering:
    """Every rank makes one and calls `run`. The first rank then has the `value`."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._sharded: dict[int, tuple[Path, Any, Any]] = {}  # Each DTensor comes with its path and its stand-in.
        self._stand_ins: dict[Hashable, Any] = {}  # These are on `meta`, and give the layout their shapes and ties.
        self._places: dict[int, tuple[deferred.OnDevice, Array]] = {}  # The keys are the ids of the stand-ins.
        self.value = Value(b"", 0, ())

    def run(self, ranks: Ranks, connection: Connection, cast: str | None, deadline: float | None) -> None:
        def prepare() -> int:
            tree = map_leaves(self._stand_in, self._tree)
            if ranks.is_first:
                self._lay_out(codec.Flat(tree, connection.connected(deadline), tie=True, cast=cast), connection)
            described = [(path, tuple(each.shape), each.dtype) for path, each, _ in self._sharded.values()]
            return xxhash.xxh3_64_intdigest(repr(described).encode(errors="replace"))

        if len(set(ranks.each(prepare))) > 1:
            raise Invalid("the ranks passed DTensors that differ in their names, shapes or dtypes")
        failure = None
        for _, tensor, stand_in in self._sharded.values():
            whole = tensor.detach().full_tensor()
            try:
                if place := self._places.pop(id(stand_in), None):
                    place[0].standing_for(whole).copy_to(place[1])
            except Exception as error:  # The other ranks wait for this one in each of the gathers that are left.
                failure = failure or error
            del whole
        ranks.each(lambda: _raise(failure))

    def _stand_in(self, path: Path, leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        if id(leaf) not in self._sharded:
            local = leaf.detach().to_local()
            if local.is_meta:
                raise Invalid(f"{name_of(path)} is a DTensor on meta; give it values on a real device first")
            # The tensors of a state dict are new objects, which are tied if their shards are the same memory.
            memory = leaves.address(local) or id(leaf), leaf.dtype, leaf.shape, local.stride(), leaf.placements
            stand_in = sys.modules["torch"].empty(leaf.shape, dtype=leaf.dtype, device="meta")
            self._sharded[id(leaf)] = path, leaf, self._stand_ins.setdefault(memory, stand_in)
        return self._sharded[id(leaf)][2]

    def _lay_out(self, flat: codec.Flat, connection: Connection) -> None:
        """Makes the value, and copies into it all that is not sharded."""
        layout, stand_ins = flat.layout, set(map(id, self._stand_ins.values()))
        value = connection.borrow(layout.size) if layout.size >= SHARED else None
        self.value = value or Value(b"", layout.size, [np.zeros(layout.size, np.uint8)])
        self.value.layout = flat.data
        for index, array in zip(layout.order, flat.arrays, strict=True):
            source: Any = array
            out: Array = np.ndarray(source.shape, source.dtype, self.value.frames[0], layout.offsets[index])
            if isinstance(source, deferred.OnDevice) and id(source.tensor) in stand_ins:
                self._places[id(source.tensor)] = source, out
            else:
                deferred.copy(source, out)


def _raise(failure: Exception | None) -> None:
    if failure is not None:
        raise failure
