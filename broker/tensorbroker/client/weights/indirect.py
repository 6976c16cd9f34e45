"""Modules that writing to their state does not fill, and that need `load_state_dict`.

They have extra state or hooks, or they shape their tensors as they load, as lazy modules do. `load_state_dict` runs the
module's own code, which may refuse the weights halfway. So such a module is backed up on the host first.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.client.weights.destination import is_wrapper, write_tensor
from tensorbroker.client.weights.matching import bare
from tensorbroker.client.weights.state_dict import plain_key, plain_state
from tensorbroker.wire import leaves
from tensorbroker.wire.tree import Slot, can_set, map_leaves, walk

EXTRA_STATE = "_extra_state"
ABSENT = object()

_FSDP = "torch.distributed.fsdp._fully_shard"


class ModuleState:
    """A module during one load. `plain` is its state under plain keys, and is what the load fills.

    `handed` has the entries, by plain key, that go to the module as they are, since they fit nothing that it has yet.
    """

    def __init__(self, module: Any) -> None:
        self.module, self._state = module, module.state_dict(keep_vars=True)
        self.plain, self.handed = plain_state(module, self._state), dict[str, Any]()
        live, self._has_hooks = [], False
        for each in module.modules():
            live += each._parameters.values()
            live += each._buffers.values()
            self._has_hooks = self._has_hooks or _any_hook(each._load_state_dict_post_hooks)
        self._live = [tensor for tensor in live if tensor is not None]
        self._is_live = set(map(id, self._live)).issuperset(map(id, self._state.values()))
        self._slots: list[Slot] = []
        self._replaced: dict[str, Any] = {}  # These are copies of the entries for which others are handed.
        self._undo: list[Callable[[], None]] = []

    @property
    def is_indirect(self) -> bool:
        return self._has_hooks or self._is_strict

    @property
    def _is_strict(self) -> bool:
        """Otherwise the state is already in the module's own tensors, and only hooks are left to run."""
        return bool(self.handed) or not self._is_live

    @property
    def may_take_more(self) -> bool:
        """Whether the module may want entries that its state does not have yet."""
        return bool(self._loaders) or any(key.endswith(EXTRA_STATE) for key in self.plain)

    def loads_itself(self, key: str) -> bool:
        """Whether the module has code of its own for this entry."""
        return bare((key,)).startswith(self._loaders)

    @functools.cached_property
    def _loaders(self) -> tuple[str, ...]:
        return tuple(
            bare((f"{name}.",)).lstrip(".")
            for name, each in self.module.named_modules()
            if _any_hook(each._load_state_dict_pre_hooks)
            or not type(each)._load_from_state_dict.__module__.startswith(("torch.nn.", "torch.jit.", "torch.ao.nn."))
        )

    def back_up(self) -> None:
        """Raises if a parameter that a hook hides from the state could not take its values."""
        for name, parameter in self.module.named_parameters():
            if self._is_strict and leaves.lacks_memory(parameter):
                raise Invalid(f"its parameter {name!r} is a tensor on {parameter.device} with no memory")
        self._slots = [slot for slot in walk(self.plain) if slot[0][0] not in self.handed]
        replaced = {key: self.plain[key] for key in self.handed.keys() & self.plain.keys()}
        self._replaced = {key: _copy_of(entry) for key, entry in replaced.items()}
        spared = set(map(id, replaced.values()))  # The module may want to resize these.
        arrays = [*self._live, *(leaf for _, leaf, _ in self._slots if leaves.is_array(leaf))]
        for array in {id(array): array for array in arrays}.values():
            if _is_uninitialized(array):
                self._undo.append(functools.partial(_uninitialize, array, type(array), array.data))
            elif id(array) not in spared:
                with contextlib.suppress(Invalid):  # A buffer outside the state may be anything, and is not written.
                    self._undo.append(_undoing(array))

    def load(self, instead: dict[str, Any] | None = None, *, strict: bool = True) -> None:
        """Hands the module its state, as that now stands."""
        entries = self.plain | (self.handed if instead is None else instead)
        own_keys = {plain_key(self.module, key): key for key in self._state}
        state = copy.copy(self._state)  # The copy has the versions that torch keeps beside the entries.
        state.clear()
        for key, entry in entries.items():
            if entry is not ABSENT:
                state[own_keys.get(key) or _spelled_like(key, own_keys)] = entry
        frozen = any(not _is_uninitialized(tensor) and tensor.is_inference() for tensor in self._live)
        with sys.modules["torch"].inference_mode() if frozen else contextlib.nullcontext():
            self.module.load_state_dict(
                state, **({} if self._is_strict and (strict or not self.handed) else {"strict": False})
            )

    def restore(self) -> None:
        for path, leaf, holder in self._slots:
            if not leaves.is_array(leaf) and can_set(holder):
                holder[path[-1]] = leaf
        self._restore_arrays()
        with contextlib.suppress(Exception):  # A module that refuses its own state has still been given all of it.
            self.load(self._replaced)
        self._restore_arrays()  # A hook's copies may have fewer bits than the tensors that they stand for.

    def _restore_arrays(self) -> None:
        for undo in self._undo:
            with contextlib.suppress(RuntimeError):  # A buffer that cannot be written has not been written.
                undo()


def _any_hook(hooks: dict[int, Any]) -> bool:
    """FSDP2's own hooks only mend parameters that were replaced, or left whole, and `state_dict` has seen to that."""
    return bool(hooks) and not all(_FSDP in str(getattr(hook, "__module__", "")) for hook in hooks.values())


def _spelled_like(key: str, own_keys: dict[str, str]) -> str:
    """A plain key that the module lacks, with the wrappers' prefixes that its nearest neighbour has."""
    owner = key
    while owner:
        owner = owner.rpartition(".")[0]
        prefix = f"{owner}." if owner else ""
        for plain, own in own_keys.items():
            if plain.startswith(prefix) and own.endswith(rest := plain.removeprefix(prefix)):
                return own.removesuffix(rest) + key.removeprefix(prefix)
    return key


def _is_uninitialized(thing: Any) -> bool:
    return isinstance(thing, sys.modules["torch"].nn.parameter.UninitializedTensorMixin)


def _uninitialize(tensor: Any, kind: type, data: Any) -> None:
    """The mirror of torch's `materialize`."""
    tensor.data, tensor.__class__ = data, kind


def _copy_of(entry: Any) -> Any:
    if _is_uninitialized(entry):
        return entry
    return (
        entry.detach().clone() if leaves.is_tensor(entry) else map_leaves(lambda _, leaf: leaf, entry, keep_types=True)
    )


def _undoing(target: Any) -> Callable[[], None]:
    """A function that gives an array or a tensor back the values that it has now."""
    is_tensor = not isinstance(target, np.ndarray)
    if is_tensor and leaves.is_dense(target) and (is_wrapper(target) or leaves.may_grow(target)):
        return functools.partial(write_tensor, target, target.detach().clone())
    _, dtype, data = leaves.dissect(target)
    if is_tensor and (not target.is_cpu or target.is_conj() or target.is_neg()):  # Then `data` is already a copy.
        return functools.partial(write_tensor, target, leaves.to_tensor(dtype, data))
    return functools.partial(np.copyto, data, data.copy())
