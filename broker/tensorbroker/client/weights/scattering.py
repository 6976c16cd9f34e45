"""Fills each rank's own shards from a version that only the first rank has.

The tensors pass between the ranks one at a time, and a rank keeps only its shard of each. Nothing is written until
every rank has found that the weights fit.
"""

import sys
from collections import defaultdict
from typing import Any

import numpy as np

from tensorbroker.client.weights.destination import Stored
from tensorbroker.client.weights.load import Load
from tensorbroker.client.weights.ranks import Ranks, is_dtensor
from tensorbroker.wire import DEEPEST, SMALL, Array, Limits, Value, codec, leaves
from tensorbroker.wire.layout import Layout, Leaf, parse
from tensorbroker.wire.tree import Path

_UNLIMITED = Limits(value_bytes=1 << 62, tree_depth=DEEPEST, leaves=1 << 62)  # The first rank's broker has checked.

_Place = tuple[int, Leaf] | None  # An offset alone would not do, since an empty leaf has that of the next.


def load(ranks: Ranks, target: Any, value: Value | None, only: tuple[str, ...] | None, strict: bool) -> None:
    """`value` is None on every rank but the first."""
    value = _outline(ranks, codec.select(value, only, _UNLIMITED) if value and only else value)
    layout, loads = parse(value.layout, _UNLIMITED), list[Load]()
    ranks.each(lambda: loads.append(Load(target, value, _UNLIMITED, only, strict)))
    failure = _deal(ranks, loads[0], value, layout)

    def check() -> None:
        if failure is not None:
            raise failure
        loads[0].check()

    ranks.each(check)
    ranks.each(loads[0].write)


def _outline(ranks: Ranks, value: Value | None) -> Value:
    """Gives the other ranks the layout and the small leaves. The rest is zeros, which take no memory until written."""
    data = np.frombuffer(bytearray(value.layout if value else b""), np.uint8)
    length = ranks.first(lambda: len(data))
    ranks.broadcast(data := data if value else np.empty(length, np.uint8))
    layout = parse(data.tobytes(), _UNLIMITED)
    value = value or Value(layout.data, layout.size, [np.zeros(layout.size, np.uint8)])
    large = [offset for leaf, offset in zip(layout.leaves, layout.offsets, strict=True) if leaf.nbytes >= SMALL]
    ranks.broadcast(_bytes(value, 0, min(large, default=layout.size)))
    return value


def _deal(ranks: Ranks, plan: Load, value: Value, layout: Layout) -> Exception | None:
    """Puts a shard in the place of each DTensor's source. It goes on after a failure, since the other ranks do."""
    takers: dict[_Place, dict[Path, Any]] = defaultdict(dict)  # These DTensors each take a shard of a leaf.
    wanted_whole = set(map(_place, plan.spare_sources))
    for path, current, _ in plan.slots:
        source = plan.sources[path]
        if is_dtensor(current) and type(source) is Stored and source.form and source.leaf.shape == current.shape:
            takers[_place(source)][path] = current
        else:
            wanted_whole.add(_place(source))
    failure, replaced = None, dict[Path, tuple[Any, Stored]]()
    for index in layout.order:
        offset, leaf = place = layout.offsets[index], layout.leaves[index]
        if ranks.is_first or leaf.nbytes < SMALL or place in wanted_whole:
            data = _bytes(value, offset, leaf.nbytes)
        else:
            data = np.empty(leaf.nbytes, np.uint8)
        if leaf.nbytes >= SMALL:
            ranks.broadcast(data)
        try:
            whole, tensors = Stored(leaf, 0, Value(b"", leaf.nbytes, [data])), takers[place]
            shards = {id(tensor): _shard(tensor, whole) for tensor in tensors.values()}  # Tied parameters share one.
            replaced |= {path: shards[id(tensor)] for path, tensor in tensors.items()}
        except Exception as error:
            failure = failure or error
    plan.replace(replaced)
    return failure


def _place(source: Any) -> _Place:
    return (source.part[0], source.leaf) if type(source) is Stored else None


def _shard(tensor: Any, source: Stored) -> tuple[Any, Stored]:
    """This rank's part of a DTensor, and of its source. Torch cuts it, so that it is cut as the DTensor was."""
    whole = leaves.to_tensor(source.leaf.dtype, source.array(Value(b"", 0, ())))
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    part = distribute(whole, tensor.device_mesh, tensor.placements, src_data_rank=None).to_local()
    _, dtype, array = leaves.dissect(part)
    return tensor.detach().to_local(), Stored.of(dtype, array.copy())


def _bytes(value: Value, offset: int, size: int) -> Array:
    return value.array(offset, np.dtype(np.uint8), (size,), size)
