"""Fills a module or a tree in place from a version of weights. Nothing is written until everything matches."""

import functools
import sys
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.weights.state_dict import is_module, plain_key, plain_state
from tensorbroker.wire import CHUNK, Leaf, Limits, Value, casting, codec, flat_bytes, leaves
from tensorbroker.wire.dtypes import STORAGE, describe
from tensorbroker.wire.layout import parse
from tensorbroker.wire.tree import Path, Slot, as_branch, find_arrays, flatten, name_of, walk

_FLOATS = {describe(name) for name in STORAGE if casting.is_float(name)}


class _Stored:
    """A leaf of the weights: where it lies in the value, and for an array the dtype and shape that a target needs."""

    __slots__ = ("form", "leaf", "part")

    def __init__(self, leaf: Leaf, offset: int) -> None:
        self.leaf, self.part = leaf, (offset, STORAGE[leaf.dtype], leaf.shape, leaf.nbytes)
        self.form = (describe(leaf.dtype), leaf.shape) if leaf.kind in ("numpy", "torch") else None


def anchors(target: Any) -> list[Any]:
    """The modules and arrays that make a target what it is, however often the dict around them is built anew."""
    return find_arrays(target, is_module)


def select(tree: Any, only: tuple[str, ...] | None) -> Any:
    if only is None:
        return tree
    keys = list(tree) if isinstance(tree, dict) else []
    if missing := [key for key in only if key not in keys]:
        raise Invalid(f"only= names {quote(missing)}, but the weights have the keys {quote(keys)}")
    return {key: tree[key] for key in only}


def load(target: Any, value: Value, limits: Limits, only: tuple[str, ...] | None) -> None:
    keyed = only is not None and isinstance(target, Mapping) and any(key in target for key in only)
    if only and keyed:
        target = {key: target[key] for key in only if key in target}
    bare = only is not None and len(only) == 1 and not keyed  # The target is the one network, with no dict around it.
    sources = _sources(value.layout, limits, only, bare)
    indirect: list[Any] = []
    slots = walk(target, functools.partial(_branch_of, indirect))
    _require_match(slots, sources)
    for path, current, holder in slots:
        source = sources[path]
        if type(source) is not _Stored:
            if isinstance(holder, MutableMapping | MutableSequence):
                holder[path[-1]] = source
        elif source.form:
            _copy(current, value, source)
        else:
            holder[path[-1]] = codec.as_sent(source.leaf, value.array(*source.part).copy())
    for module, state, plain in indirect:
        state.update({key: plain[plain_key(module, key)] for key in state})
        module.load_state_dict(state)


@functools.lru_cache(maxsize=16)
def _sources(data: bytes, limits: Limits, only: tuple[str, ...] | None, bare: bool) -> dict[Path, Any]:
    layout = parse(data, limits)
    tree = select(layout.build(list(map(_Stored, layout.leaves, layout.offsets))), only)
    return flatten(tree[only[0]] if only and bare else tree)


def _branch_of(indirect: list[Any], node: Any) -> Any:
    """Here a module is a branch. It joins `indirect` if writing to its state would not reach it."""
    if not is_module(node):
        return as_branch(node)
    state = node.state_dict(keep_vars=True)
    plain = plain_state(node, state)
    live = {id(tensor) for tensor in (*node.parameters(), *node.buffers())}
    if not live.issuperset(map(id, state.values())):  # The module has extra state, or a hook has made copies.
        indirect.append((node, state, plain))
    return plain


def _require_match(slots: list[Slot], sources: dict[Path, Any]) -> None:
    missing, mismatches, unexpected = [], [], sources.copy()
    for path, current, holder in slots:
        if path not in unexpected:
            missing.append(path)
        elif problem := _mismatch(holder, current, unexpected.pop(path)):
            mismatches.append(f"{name_of(path)} {problem}")
    problems = [f"the weights lack {_names(missing)}"] if missing else []
    if unexpected:
        problems.append(f"the target lacks {_names(list(unexpected))}")
    problems += mismatches
    if problems:
        raise Invalid(f"the weights do not fit the target, which is unchanged: {'; '.join(problems[:10])}")


def _mismatch(holder: Any, current: Any, source: Any) -> str | None:
    sent = source.form if type(source) is _Stored else None
    if type(current) is np.ndarray or leaves.is_array(current):
        has = leaves.dtype_name(current.dtype), current.shape
        widens = sent and source.leaf.cast and has[0] in _FLOATS and has[1] == sent[1]
        if has != sent and not widens:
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
    # The copy goes through NumPy, since torch's own copy starts OpenMP, which hangs in a forked child.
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
    return ", ".join(map(name_of, paths[:8])) + more
