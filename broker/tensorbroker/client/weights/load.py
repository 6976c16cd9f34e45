"""Fills a module or a tree in place from a version of weights. Nothing is written until everything can be."""

import functools
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._errors import Invalid, a_type, quote
from tensorbroker.client.weights.destination import Destination, Stored, destination, plain_destination, write
from tensorbroker.client.weights.indirect import Indirect, indirect
from tensorbroker.client.weights.overlap import conflicts
from tensorbroker.client.weights.state_dict import is_module, plain_state
from tensorbroker.wire import Limits, Value, casting, codec, leaves, mismatch
from tensorbroker.wire.dtypes import STORAGE, describe
from tensorbroker.wire.layout import parse
from tensorbroker.wire.tree import Path, Slot, as_branch, find_arrays, flatten, map_leaves, name_of, walk

_FLOATS = {describe(name) for name in STORAGE if casting.is_float(name)}


class _Writes(NamedTuple):
    """What a load has checked: the arrays to fill, and each other leaf's path, new value and holder."""

    arrays: list[Destination]
    others: list[Slot]

    def apply(self, value: Value) -> None:
        write(self.arrays, value)
        for path, leaf, holder in self.others:
            holder[path[-1]] = leaf


def anchors(target: Any) -> list[Any]:
    """The modules and arrays that make a target what it is, however often the dict around them is built anew."""
    return find_arrays(target, is_module)


def select(tree: Any, only: tuple[str, ...] | None) -> Any:
    if only is None:
        return tree
    if not isinstance(tree, dict):
        found = "a single leaf" if as_branch(tree) is None else a_type(tree)
        raise Invalid(f"only= names {quote(list(only))}, but the weights are {found}, not a dict, and have no keys")
    if missing := [key for key in only if key not in tree]:
        raise Invalid(f"only= names {quote(missing)}, but the weights have the keys {quote(list(tree))}")
    return {key: tree[key] for key in only}


def load(target: Any, value: Value, limits: Limits, only: tuple[str, ...] | None) -> None:
    keyed = only is not None and isinstance(target, Mapping) and any(key in target for key in only)
    if only and keyed:
        target = {key: target[key] for key in only if key in target}
    bare = only is not None and len(only) == 1 and not keyed  # The target is the one network, with no dict around it.
    tree, sources = _sources(value.layout, limits, only, bare)
    modules: list[Indirect] = []
    slots = walk(target, functools.partial(_branch_of, modules))
    known = [slot for slot in slots if slot[0] in sources]
    writes, problems = _check(known, sources, value)
    if not len(known) == len(slots) == len(sources):
        problems = _path_problems(tree, target) + problems
    if problems:
        raise _misfit(problems)
    if modules:
        writes = _load_indirect(modules, writes, value)
    writes.apply(value)


@functools.lru_cache(maxsize=16)
def _sources(data: bytes, limits: Limits, only: tuple[str, ...] | None, bare: bool) -> tuple[Any, dict[Path, Any]]:
    """The tree of the weights, and its leaves by their paths."""
    layout = parse(data, limits)
    tree = select(layout.build(list(map(Stored, layout.leaves, layout.offsets))), only)
    tree = tree[only[0]] if only and bare else tree
    return tree, flatten(tree)


def _branch_of(modules: list[Indirect], node: Any) -> Any:
    """Here a module is a branch. It joins `modules` if writing to its state would not fill it."""
    if not is_module(node):
        return as_branch(node)
    state = node.state_dict(keep_vars=True)
    plain = plain_state(node, state)
    if found := indirect(node, state, plain):
        modules.append(found)
    return plain


def _check(slots: list[Slot], sources: dict[Path, Any], value: Value) -> tuple[_Writes, list[str]]:
    """The writes that the slots need, and what is wrong with those that cannot be made."""
    writes, paths, problems, plain_types = _Writes([], []), [], [], leaves.array_types()
    for path, current, holder in slots:
        source = sources[path]
        if type(source) is Stored and type(current) in plain_types and (found := plain_destination(current, source)):
            writes.arrays.append(found)
            paths.append(path)
            continue
        try:
            if leaves.is_array(current):
                _require_form(current, source)
                writes.arrays.append(destination(current, source, value))
                paths.append(path)
            elif type(source) is Stored and source.form:
                raise Invalid(f"is {source.leaf} in the weights, but {a_type(current)} in the target")
            elif isinstance(holder, MutableMapping | MutableSequence):
                if type(source) is Stored:
                    source = codec.as_sent(source.leaf, value.array(*source.part).copy())
                writes.others.append((path, source, holder))
            elif type(source) is Stored or source != current:
                raise Invalid("cannot be set in place")
        except Invalid as error:
            problems.append(f"{name_of(path)} {error}")
    for group in conflicts(writes.arrays, value):
        names = _names([paths[index] for index in group])
        problems.append(f"elements of {names} share memory in the target, but differ in the weights")
    return writes, problems


def _require_form(current: Any, source: Any) -> None:
    if not isinstance(current, np.ndarray) and not leaves.is_dense(current):
        layout = str(current.layout).removeprefix("torch.")
        kind = "a nested" if current.is_nested else "an uninitialized" if layout == "strided" else f"a {layout}"
        raise Invalid(f"is {kind} tensor in the target, which cannot be filled in place")
    sent = source.form if type(source) is Stored else None
    has = leaves.dtype_name(current.dtype), current.shape
    if has != sent and not (sent and source.leaf.cast and has[0] in _FLOATS and has[1] == sent[1]):
        found = source.leaf if sent else "not an array"
        raise Invalid(f"is {found} in the weights, but {has[0]} {tuple(has[1])} in the target")


def _path_problems(tree: Any, target: Any) -> list[str]:
    sent = map_leaves(lambda _, leaf: np.empty(0) if type(leaf) is Stored else leaf, tree)
    places = "in the weights", "in the target"
    causes, unexpected, missing = mismatch.compare(sent, target, places, functools.partial(_branch_of, []))
    problems = causes[:4] + ([f"the weights lack {_names(missing)}"] if missing else [])
    return problems + ([f"the target lacks {_names(unexpected)}"] if unexpected else [])


def _load_indirect(modules: list[Indirect], writes: _Writes, value: Value) -> _Writes:
    """Fills these modules before the rest of the target, so that only they need undoing. Returns the other writes."""
    arrays = {id(leaf) for module in modules for _, leaf, _ in module.slots}
    holders = {id(holder) for module in modules for _, _, holder in module.slots}
    own, rest = _Writes([], []), _Writes([], [])
    for each in writes.arrays:
        (own if id(each[0]) in arrays else rest).arrays.append(each)
    for slot in writes.others:
        (own if id(slot[2]) in holders else rest).others.append(slot)
    for module in modules:
        try:
            module.back_up()
        except Invalid as error:
            raise _misfit([f"{a_type(module.module)} cannot be filled: {error}"]) from None
    own.apply(value)
    for module in modules:
        try:
            module.load()
        except Exception as error:  # The module's own code may raise anything.
            for written in modules:
                written.restore()
            reason = " ".join(str(error).split())
            raise _misfit([f"{a_type(module.module)} refused them with {a_type(error)}: {reason}"]) from error
    return rest


def _misfit(problems: list[str]) -> Invalid:
    return Invalid(f"the weights do not fit the target, which is unchanged: {'; '.join(problems[:10])}")


def _names(paths: list[Path]) -> str:
    more = f" and {len(paths) - 8} more" if len(paths) > 8 else ""
    return ", ".join(map(name_of, paths[:8])) + more
