"""Some top-level keys of a value, for a subscriber who follows only those.

This runs on the broker's loop for each version. Versions nearly always share their layout, so the walk of the tree is
cached, and what is left is one slice for each run of leaves that lie together.
"""

from collections.abc import Collection
from typing import NamedTuple

from tensorbroker._limits import Limits
from tensorbroker.wire import header
from tensorbroker.wire.cache import SizedCache
from tensorbroker.wire.layout import arrange, parse
from tensorbroker.wire.tagged import renumber
from tensorbroker.wire.value import Value

CACHE_BYTES = 16 << 20


class Plan(NamedTuple):
    """The part's layout and size, and where its runs of bytes start and stop in the whole. None is the whole."""

    layout: bytes | None
    size: int
    starts: list[int]
    stops: list[int]
    kept: list[int]  # These are the indices that the part's leaves have in the whole.
    key_bytes: int  # This is the memory of what the cache keeps the plan under.

    def memory(self) -> int:
        return self.key_bytes + len(self.layout or b"") + 96 * len(self.starts) + 40 * len(self.kept)


_plans = SizedCache(CACHE_BYTES, Plan.memory)


def select(value: Value, keys: Collection[str], limits: Limits) -> Value:
    """Some top-level keys of a value, as a value that shares its memory.

    The other keys stay, holding None, so that a subscriber who asked for a wrong key can name the right ones.
    """
    part = plan(value.layout, keys, limits)
    if part.layout is None:
        return value
    runs = zip(part.starts, part.stops, strict=True)
    return Value(part.layout, part.size, [piece for start, stop in runs for piece in value.pieces(start, stop)])


def plan(layout: bytes, keys: Collection[str], limits: Limits) -> Plan:
    return _plans.get(_plan, layout, frozenset(keys), limits)


def _plan(data: bytes, keys: frozenset[str], limits: Limits) -> Plan:
    whole, key_bytes = parse(data, limits), len(data) + 192 * len(keys) + 4 * sum(map(len, keys))
    tree = whole.own_tree()
    if not isinstance(tree, dict) or tree.keys() <= keys:
        return Plan(None, whole.size, [], [], [], key_bytes)
    numbers: dict[int, int] = {}
    tree = {key: renumber(node, numbers) if key in keys else None for key, node in tree.items()}
    kept = list(numbers) + [len(whole.leaves) - 1] * whole.has_names
    leaves = [whole.leaves[index] for index in kept]
    order, offsets, size = arrange(leaves)
    starts: list[int] = []
    stops: list[int] = []
    shift = None  # Leaves that move by the same distance lie together in the whole, as they do in the part.
    for index in order:
        if nbytes := leaves[index].nbytes:
            start = whole.offsets[kept[index]]
            if start - offsets[index] == shift:
                stops[-1] = start + nbytes
            else:
                shift = start - offsets[index]
                starts.append(start)
                stops.append(start + nbytes)
    return Plan(header.dumps((tree, [leaf.entry for leaf in leaves])), size, starts, stops, kept, key_bytes)
