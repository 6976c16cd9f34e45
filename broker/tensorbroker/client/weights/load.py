"""Fills a module or a tree in place from a version of weights. Nothing is written until everything can be."""

import functools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type, quote
from tensorbroker.client.weights import conversion
from tensorbroker.client.weights.destination import Destination, Stored, destination, plain_destination, write
from tensorbroker.client.weights.indirect import ABSENT, EXTRA_STATE, ModuleState
from tensorbroker.client.weights.matching import bare, match
from tensorbroker.client.weights.overlap import conflicts
from tensorbroker.client.weights.plan import Plan
from tensorbroker.client.weights.state_dict import around_modules, is_module
from tensorbroker.wire import Limits, Value, codec, leaves, mismatch
from tensorbroker.wire.layout import parse
from tensorbroker.wire.records import Entries
from tensorbroker.wire.refusals import is_packed
from tensorbroker.wire.tree import (
    Path,
    Slot,
    as_branch,
    can_set,
    dotted,
    find_arrays,
    flatten,
    map_leaves,
    name_of,
    named_tuples_in,
    nodes_of,
    require_order,
    walk,
)

_OPTIONAL = "num_batches_tracked"  # Torch lets a state lack this, as older ones do.


def anchors(target: Any) -> list[Any]:
    """The modules and arrays that make a target what it is, however often the dict around them is built anew."""
    if found := find_arrays(target, is_module):
        return found
    if any(map(leaves.is_foreign, flatten(target).values())):
        raise Invalid(f"the target holds no arrays of NumPy or torch, and {conversion.IMMUTABLE}")
    raise Invalid(f"the target must be a module or a tree of arrays, not {a_type(target)}")


def select(tree: Any, only: tuple[str, ...] | None) -> Any:
    if only is None:
        return tree
    if not isinstance(tree, dict):
        found = "a single leaf" if as_branch(tree) is None else a_type(tree)
        raise Invalid(f"only= names {quote(list(only))}, but the weights are {found}, not a dict, and have no keys")
    if missing := [key for key in only if key not in tree]:
        raise Invalid(f"only= names {quote(missing)}, but the weights have the keys {quote(list(tree))}")
    return {key: tree[key] for key in only}


def load(
    target: Any,
    value: Value,
    limits: Limits,
    only: tuple[str, ...] | None,
    strict: bool,
    plan: Plan | None,
    again: bool,
) -> Plan | None:
    """Follows the last load's `plan` if that holds. Returns one for the next, if the target may come `again`."""
    if plan is not None and (destinations := plan.destinations(target, value, strict)) is not None:
        write(destinations, value)
        return plan
    whole = Load(target, value, limits, only, strict)
    whole.check()
    whole.write()
    return Plan.of(target, found, value.layout, strict) if again and (found := whole.only_arrays) else None


@functools.lru_cache(maxsize=16)
def _sources(data: bytes, limits: Limits, only: tuple[str, ...] | None, alone: bool, names: bytes | None) -> Any:
    """The tree of the weights, its leaves by their paths, and the fields of its named tuples."""
    layout = parse(data, limits)
    tree = select(layout.build(list(map(Stored, layout.leaves, layout.offsets)), names), only)
    tree = tree[only[0]] if only and alone else tree
    return tree, flatten(tree), named_tuples_in(tree) if names else {}


class Load:
    """One load: the writes that it has checked, and what stands in its way. Its paths are the target's.

    Making one pairs the target's `slots` with their `sources`. Then comes `check`, which writes nothing, and `write`.
    """

    def __init__(self, target: Any, value: Value, limits: Limits, only: tuple[str, ...] | None, strict: bool) -> None:
        named = around_modules(target) if only else None
        keyed = only is not None and isinstance(named, Mapping) and any(key in named for key in only)
        if only and named and keyed:
            target = {key: named[key] for key in only if key in named}
        alone = only is not None and len(only) == 1 and not keyed  # The target is the network, with no dict around it.
        layout = parse(value.layout, limits)
        names = bytes(value.view(layout.offsets[-1], layout.leaves[-1].nbytes)) if layout.has_names else None
        tree, sources, tuples = _sources(value.layout, limits, only, alone, names)
        require_order(tuples, target)
        self._target, self._tree, self._value, self._strict = target, tree, value, strict
        self._all_sources, self._has_names = sources, layout.has_names
        self._indirect: dict[Path, ModuleState] = {}
        self._misfits: list[str] = []  # These were left to the modules' own code.
        self._states: list[ModuleState] = []
        self._arrays: dict[Path, Destination] = {}
        self._others: list[Slot] = []  # These are the other leaves, each with its new value.
        self._faults: dict[Path, str] = {}
        self._missing: dict[Path, None] = {}
        self._unexpected: list[Path] = []  # These paths are the weights'.
        slots = walk(target, self._branch_of)
        self._pairs: dict[Path, Path] = {}
        if len(slots) != len(sources) or [slot for slot in slots if slot[0] not in sources]:
            self._pairs = match([slot[0] for slot in slots], sources)
            self._missing = {slot[0]: None for slot in slots if slot[0] not in self._pairs}
            taken = set(self._pairs.values())
            self._unexpected = [path for path in sources if path not in taken]
            slots = [slot for slot in slots if slot[0] in self._pairs]
            sources = {path: sources[source] for path, source in self._pairs.items()}
        self.slots, self.sources = slots, sources

    @property
    def spare_sources(self) -> list[Any]:
        """The leaves of the weights that have no slot, but which a module's own code may yet be handed."""
        if not any(state.may_take_more for state in self._states):
            return []
        return [self._all_sources[path] for path in self._unexpected]

    @property
    def only_arrays(self) -> list[Destination] | None:
        """The checked destinations, if there is nothing else to write, and the layout alone has decided them."""
        return None if self._indirect or self._others or self._has_names else list(self._arrays.values())

    def replace(self, pairs: Mapping[Path, tuple[Any, Any]]) -> None:
        """Has some paths fill another array, from another source."""
        self.slots = [(path, pairs[path][0] if path in pairs else leaf, holder) for path, leaf, holder in self.slots]
        self.sources = self.sources | {path: source for path, (_, source) in pairs.items()}

    def check(self) -> None:
        self._check(self.slots, self.sources)
        misfits = self._problems() if self._faults or self._missing or self._unexpected else None
        modules = self._modules() if misfits is not None or any(each.is_indirect for each in self._states) else {}
        if modules or misfits is not None:
            self._hand_over(modules)
            if problems := self._problems():
                raise _misfit(problems)
        if groups := conflicts(list(self._arrays.values()), self._value):
            paths = list(self._arrays)
            shared = [_names([paths[index] for index in group]) for group in groups]
            raise _misfit(
                [f"elements of {names} share memory in the target, but differ in the weights" for names in shared]
            )
        self._indirect = {path: state for path, state in modules.items() if state.is_indirect}
        self._misfits = misfits or []

    def write(self) -> None:
        if self._indirect:
            self._load_indirect(self._indirect, self._misfits)
        self._write(self._arrays, self._others)

    def _branch_of(self, node: Any) -> Any:
        """Here a module is a branch."""
        if is_module(node):
            self._states.append(ModuleState(node))
            return self._states[-1].plain
        branch = as_branch(node)
        for key, child in branch.items() if type(branch) is Entries else ():
            if leaves.is_tensor(child) and child is not branch[key]:
                raise _misfit([f"{a_type(node)} gives out copies of its tensors; load into its contiguous()"])
        return branch

    def _modules(self) -> dict[Path, ModuleState]:
        paths = [path for path, leaf, _ in walk(self._target, around_modules) if is_module(leaf)]
        return dict(zip(paths, self._states, strict=True))

    def _check(self, slots: list[Slot], sources: dict[Path, Any]) -> None:
        arrays, value, plain_types = self._arrays, self._value, leaves.array_types()
        for path, current, holder in slots:
            source = sources[path]
            is_plain = type(source) is Stored and type(current) in plain_types
            if is_plain and (found := plain_destination(current, source)):
                arrays[path] = found
                continue
            try:
                if leaves.is_array(current):
                    arrays[path] = destination(current, conversion.for_array(current, source, value), value)
                    continue
                new = conversion.for_other(current, source, value)
                if can_set(holder):
                    self._others.append((path, new, holder))
                elif not codec.same(new, current):
                    raise Invalid("cannot be set in place")
            except Invalid as error:
                self._faults[path] = f"{name_of(path)} {error}"

    def _hand_over(self, modules: dict[Path, ModuleState]) -> None:
        """Leaves each entry that does not fit to its module's own code, where that has any for the entry."""
        nodes = {path: node for path, (node, _) in nodes_of(self._tree).items()} if modules else {}
        entries = {(*at, key): state for at, state in modules.items() for key in state.plain}
        extras = match(*([path for path in each if dotted(path).endswith(EXTRA_STATE)] for each in (entries, nodes)))

        settled: dict[Path, Path | None] = {}  # Each has its source in the weights, if there is one.

        def hand(state: ModuleState, path: Path, source: Path | None) -> None:
            state.handed[path[-1]] = ABSENT if source is None else self._copy(nodes[source], as_sent=path in extras)
            settled[path] = source

        for path, state in entries.items():
            if path in extras:
                is_faulty = any(_is_below(fault, [path]) for fault in self._faults)
                if is_faulty or not conversion.are_alike(state.plain[path[-1]], nodes[extras[path]]):
                    hand(state, path, extras[path])
            elif path in self._missing and dotted(path).endswith(_OPTIONAL):
                settled[path] = None
            elif (path in self._faults or (self._strict and path in self._missing)) and state.loads_itself(path[-1]):
                hand(state, path, None if path in self._missing else self._pairs.get(path, path))
        self._forget(settled)
        for at, state in modules.items():
            prefix = bare((*at, ""))
            for source in [source for source in self._unexpected if bare(source).startswith(prefix)]:
                if (key := bare(source).removeprefix(prefix)) not in state.plain and state.loads_itself(key):
                    hand(state, (*at, key), source)
        self._forget(settled)

    def _copy(self, tree: Any, as_sent: bool) -> Any:
        def revive(path: Path, leaf: Any) -> Any:
            if type(leaf) is not Stored:
                return leaf
            array = leaf.array(self._value).copy()
            if as_sent or not leaf.form:
                return codec.as_sent(leaf.leaf, array)
            return leaves.to_tensor(leaf.leaf.dtype, array)

        return map_leaves(revive, tree)

    def _forget(self, settled: dict[Path, Path | None]) -> None:
        """Drops all that is known of the leaves below some paths, and below their sources."""
        self._arrays = {path: each for path, each in self._arrays.items() if not _is_below(path, settled)}
        self._faults = {path: each for path, each in self._faults.items() if not _is_below(path, settled)}
        self._others = [slot for slot in self._others if not _is_below(slot[0], settled)]
        self._missing = {path: None for path in self._missing if not _is_below(path, settled)}
        sources = set(settled.values())
        self._unexpected = [path for path in self._unexpected if not _is_below(path, sources)]

    def _problems(self) -> list[str]:
        faults = list(self._faults.values())
        if any(is_packed(dotted(path)) for path in self._missing):
            return [f"it is quantized; {conversion.UNQUANTIZED}"]
        is_idle = not (self._arrays or self._others or faults or any(state.handed for state in self._states))
        if not (self._missing or self._unexpected) or not (self._strict or is_idle):
            return faults
        sent = map_leaves(lambda _, leaf: np.empty(0) if type(leaf) is Stored else leaf, self._tree)
        states = {id(state.module): state.plain for state in self._states}
        places = "in the weights", "in the target"
        causes = mismatch.compare(sent, self._target, places, lambda node: states.get(id(node), as_branch(node))).causes
        problems = causes[:4] if is_idle else []
        problems += [f"the weights lack {_names(list(self._missing))}"] if self._missing else []
        problems += [f"the target lacks {_names(self._unexpected)}"] if self._unexpected else []
        return problems + (faults or (["they have no key in common"] if is_idle else ["strict=False loads the rest"]))

    def _load_indirect(self, modules: dict[Path, ModuleState], misfits: list[str]) -> None:
        """Fills these modules before the rest of the target, so that only they need undoing."""
        for state in modules.values():
            try:
                state.back_up()
            except Invalid as error:
                raise _misfit([f"{a_type(state.module)} cannot be filled: {error}"]) from None
        arrays = {path: self._arrays.pop(path) for path in list(self._arrays) if _is_below(path, modules)}
        others = [slot for slot in self._others if _is_below(slot[0], modules)]
        self._others = [slot for slot in self._others if not _is_below(slot[0], modules)]
        self._write(arrays, others)
        for state in modules.values():
            try:
                state.load(strict=self._strict)
            except Exception as error:  # The module's own code may raise anything.
                for written in modules.values():
                    written.restore()
                reason = f"{a_type(state.module)} refused them with {a_type(error)}: {' '.join(str(error).split())}"
                raise _misfit([*misfits[:8], reason]) from error

    def _write(self, arrays: dict[Path, Destination], others: list[Slot]) -> None:
        write(arrays.values(), self._value)
        for path, leaf, holder in others:
            holder[path[-1]] = leaf


def _is_below(path: Path, tops: Container[Path | None]) -> bool:
    return any(path[:depth] in tops for depth in range(len(path) + 1))


def _misfit(problems: list[str]) -> Invalid:
    return Invalid(f"the weights do not fit the target, which is unchanged: {'; '.join(problems[:10])}")


def _names(paths: list[Path]) -> str:
    more = f" and {len(paths) - 8} more" if len(paths) > 8 else ""
    return ", ".join(map(name_of, paths[:8])) + more
