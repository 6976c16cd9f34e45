"""Fills a module or a tree in place from a version of weights. Nothing is written until everything matches."""

import functools
import sys
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.weights.state_dict import is_module, plain_key
from tensorbroker.wire import casting, codec, leaves
from tensorbroker.wire.dtypes import STORAGE, describe
from tensorbroker.wire.layout import Leaf, Path, name_of, parse, walk
from tensorbroker.wire.limits import CHUNK, Limits
from tensorbroker.wire.value import Value, flat_bytes

_FLOATS = {describe(name) for name in STORAGE if casting.is_float(name)}


class _Stored:
    """A leaf of the weights."""

    __slots__ = ("form", "leaf", "part")

    def __init__(self, leaf: Leaf, offset: int) -> None:
        self.leaf, self.part = leaf, (offset, STORAGE[leaf.dtype], leaf.shape, leaf.nbytes)
        self.form = (describe(leaf.dtype), leaf.shape) if leaf.kind in ("numpy", "torch") else None


_Slot = tuple[Any, Any, Any]
"""The dict or list that holds a leaf of the target, if any; its key there; and the leaf."""


def anchors(target: Any) -> list[Any]:
    """The modules and arrays that make a target what it is, however often the dict around them is built anew."""
    if leaves.is_array(target) or is_module(target):
        return [target]
    children = target.values() if isinstance(target, Mapping) else target if isinstance(target, list | tuple) else ()
    if leaves.array_types().issuperset(map(type, children)):
        return list(children)
    return [anchor for child in children for anchor in anchors(child)]


def select(tree: Any, only: tuple[str, ...] | None) -> Any:
    if only is None:
        return tree
    keys = list(tree) if isinstance(tree, dict) else []
    if missing := [key for key in only if key not in keys]:
        raise Invalid(f"only= names {quote(missing)}, but the weights have the keys {quote(keys)}")
    return {key: tree[key] for key in only}


def load(target: Any, value: Value, limits: Limits, only: tuple[str, ...] | None) -> None:
    bare = False
    if only is not None and isinstance(target, Mapping) and any(key in target for key in only):
        target = {key: target[key] for key in only if key in target}
    elif only is not None and len(only) == 1:  # the one network itself, with no dict around it
        bare = True
    indirect: list[tuple[Any, dict[str, Any]]] = []
    sources = _sources(value.layout, limits, only, bare)
    slots: dict[Path, _Slot] = {}
    _find_slots((None, None, target), (), slots, indirect)
    _require_match(slots, sources)
    for path, (holder, key, current) in slots.items():
        source = sources[path]
        if type(source) is not _Stored:
            if isinstance(holder, MutableMapping | MutableSequence):
                holder[key] = source
        elif source.form:
            _copy(current, value, source)
        else:
            holder[key] = codec.as_sent(source.leaf, value.array(*source.part).copy())
    for module, state in indirect:
        module.load_state_dict(state)


@functools.lru_cache(maxsize=16)
def _sources(data: bytes, limits: Limits, only: tuple[str, ...] | None, bare: bool) -> dict[Path, Any]:
    layout = parse(data, limits)
    tree = select(layout.build(list(map(_Stored, layout.leaves, layout.offsets))), only)
    return dict(walk(tree[only[0]] if only and bare else tree))


def _find_slots(slot: _Slot, path: Path, slots: dict[Path, _Slot], indirect: list[Any]) -> None:
    node, arrays = slot[2], leaves.array_types()
    if is_module(node):
        holder = node.state_dict(keep_vars=True)
        live = {id(tensor) for tensor in (*node.parameters(), *node.buffers())}
        if not live.issuperset(map(id, holder.values())):  # extra state, or a hook's copies
            indirect.append((node, holder))
        names: Any = [(plain_key(node, key), key) for key in holder]
    elif isinstance(holder := node, Mapping | list | tuple):
        keys = holder if isinstance(holder, Mapping) else range(len(holder))
        names = zip(keys, keys, strict=True)
    else:
        slots[path] = slot
        return
    for name, key in names:
        if type(child := holder[key]) in arrays:
            slots[*path, name] = holder, key, child
        else:
            _find_slots((holder, key, child), (*path, name), slots, indirect)


def _require_match(slots: dict[Path, _Slot], sources: dict[Path, Any]) -> None:
    problems = []
    if slots.keys() != sources.keys():
        if missing := [path for path in slots if path not in sources]:
            problems.append(f"the weights lack {_names(missing)}")
        if unexpected := [path for path in sources if path not in slots]:
            problems.append(f"the target lacks {_names(unexpected)}")
    for path, (holder, _, current) in slots.items():
        if path in sources and (problem := _mismatch(holder, current, sources[path])):
            problems.append(f"{name_of(path)} {problem}")
    if problems:
        raise Invalid(f"the weights do not fit the target, which is unchanged: {'; '.join(problems[:10])}")


def _mismatch(holder: Any, current: Any, source: Any) -> str | None:
    sent = source.form if type(source) is _Stored else None
    if type(current) is np.ndarray or leaves.is_array(current):
        has = leaves.dtype_name(current.dtype), current.shape
        if has != sent and not (sent and source.leaf.cast and has[0] in _FLOATS and has[1] == sent[1]):
            found = source.leaf if sent else "not an array"
            return f"is {found} in the weights, but {has[0]} {tuple(has[1])} in the target"
        return "is read-only in the target" if isinstance(current, np.ndarray) and not current.flags.writeable else None
    if sent is not None:
        return f"is {source.leaf} in the weights, but a {type(current).__name__} in the target"
    settable = isinstance(holder, MutableMapping | MutableSequence)
    return None if settable or (type(source) is not _Stored and source == current) else "cannot be set in place"


def _copy(target: Any, value: Value, source: _Stored) -> None:
    sent, (offset, stored, _, nbytes) = source.leaf.dtype, source.part
    if not isinstance(target, np.ndarray):
        if target.device.type != "cpu" or target.is_conj() or target.is_neg():
            target.detach().copy_(leaves.to_tensor(sent, value.array(*source.part)))
            return
        sys.modules["torch"].autograd.graph.increment_version(target)
    # Through NumPy, since torch's own copy starts OpenMP, which hangs in a forked child.
    _, dtype, array = leaves.dissect(target)
    if dtype == sent and nbytes <= CHUNK:
        array[...] = value.array(*source.part)
    elif not array.flags.c_contiguous:
        casting.convert(value.array(*source.part), sent, array, dtype)
    elif dtype == sent:
        value.copy_to(offset, flat_bytes(array))
    else:
        flat = array.reshape(-1)
        for start in range(0, len(flat), casting.BLOCK):
            out = flat[start : start + casting.BLOCK]
            block = value.array(offset + start * stored.itemsize, stored, out.shape, len(out) * stored.itemsize)
            casting.convert(block, sent, out, dtype)


def _names(paths: list[Path]) -> str:
    more = f" and {len(paths) - 8} more" if len(paths) > 8 else ""
    return (", ".join(map(name_of, paths[:8])) or "no keys") + more
