"""Modules that writing to their state does not fill: they have extra state or hooks, and need `load_state_dict`.

That runs the module's own code, which may refuse the weights halfway. So such a module is backed up on the host first.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.client.weights.destination import is_wrapper, write_tensor
from tensorbroker.client.weights.state_dict import plain_key
from tensorbroker.wire import leaves
from tensorbroker.wire.tree import Slot, walk


class Indirect:
    """A module during one load. `plain` is its `state` under plain keys, and is what the load fills.

    `live` holds its parameters and buffers. Unless `strict`, its state is already in those, and only hooks are left.
    """

    def __init__(
        self, module: Any, state: dict[str, Any], plain: dict[str, Any], live: list[Any], *, strict: bool
    ) -> None:
        self.module, self._state, self._plain, self._live, self._strict = module, state, plain, live, strict
        self.slots: list[Slot] = walk(plain)
        self._undo: list[Callable[[], None]] = []

    def back_up(self) -> None:
        """Raises if a parameter that a hook hides from the state could not take its values."""
        for name, parameter in self.module.named_parameters():
            if self._strict and leaves.lacks_memory(parameter):
                raise Invalid(f"its parameter {name!r} is a tensor on {parameter.device} with no memory")
        arrays = [*self._live, *(leaf for _, leaf, _ in self.slots if leaves.is_array(leaf))]
        for array in {id(array): array for array in arrays}.values():
            with contextlib.suppress(Invalid):  # A buffer outside the state may be anything, and is not written.
                self._undo.append(_undoing(array))

    def load(self) -> None:
        """Hands the module its state, as that now stands."""
        self._state.update({key: self._plain[plain_key(self.module, key)] for key in self._state})
        frozen = any(tensor.is_inference() for tensor in self._live)
        with sys.modules["torch"].inference_mode() if frozen else contextlib.nullcontext():
            self.module.load_state_dict(self._state, **({} if self._strict else {"strict": False}))

    def restore(self) -> None:
        for path, leaf, holder in self.slots:
            if not leaves.is_array(leaf) and isinstance(holder, MutableMapping | MutableSequence):
                holder[path[-1]] = leaf
        self._restore_arrays()
        with contextlib.suppress(Exception):  # A module that refuses its own state has still been given all of it.
            self.load()
        self._restore_arrays()  # A hook's copies may have fewer bits than the tensors that they stand for.

    def _restore_arrays(self) -> None:
        for undo in self._undo:
            with contextlib.suppress(RuntimeError):  # A buffer that cannot be written has not been written.
                undo()


def _undoing(target: Any) -> Callable[[], None]:
    """A function that gives an array or a tensor back the values that it has now."""
    is_tensor = not isinstance(target, np.ndarray)
    if is_tensor and leaves.is_dense(target) and is_wrapper(target):
        return functools.partial(write_tensor, target, target.detach().clone())
    _, dtype, data = leaves.dissect(target)
    if is_tensor and (not target.is_cpu or target.is_conj() or target.is_neg()):  # Then `data` is already a copy.
        return functools.partial(write_tensor, target, leaves.to_tensor(dtype, data))
    return functools.partial(np.copyto, data, data.copy())


def indirect(module: Any, state: dict[str, Any], plain: dict[str, Any]) -> Indirect | None:
    """None for a module whose state is just its own tensors, and which has no hook to run after a load."""
    live, hooked = [], False
    for each in module.modules():
        live += each._parameters.values()
        live += each._buffers.values()
        hooked = hooked or bool(each._load_state_dict_post_hooks)
    live = [tensor for tensor in live if tensor is not None]
    direct = set(map(id, live)).issuperset(map(id, state.values()))
    return None if direct and not hooked else Indirect(module, state, plain, live, strict=not direct)
