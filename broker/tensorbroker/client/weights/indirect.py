"""Modules that writing to their state does not fill: they have extra state or hooks, and need `load_state_dict`.

That runs the module's own code, which may refuse the weights halfway. So such a module is backed up on the host first.
"""

import contextlib
import sys
from collections.abc import MutableMapping, MutableSequence
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.client.weights.destination import write_tensor
from tensorbroker.client.weights.state_dict import plain_key
from tensorbroker.wire import Array, leaves
from tensorbroker.wire.tree import Slot, walk


class Indirect:
    """A module during one load. `plain` is its `state` under plain keys, and is what the load fills."""

    def __init__(self, module: Any, state: dict[str, Any], plain: dict[str, Any], live: list[Any]) -> None:
        self.module, self._state, self._plain, self._live = module, state, plain, live
        self.slots: list[Slot] = walk(plain)
        self._saved: list[tuple[Any, str, Array]] = []

    def back_up(self) -> None:
        """Raises if a parameter that a hook hides from the state could not take its values."""
        for name, parameter in self.module.named_parameters():
            if parameter.is_meta and parameter.numel():
                raise Invalid(f"its parameter {name!r} is a tensor on meta with no memory")
        arrays = [*self._live, *(leaf for _, leaf, _ in self.slots if leaves.is_array(leaf))]
        for array in {id(array): array for array in arrays}.values():
            with contextlib.suppress(Invalid):  # A buffer outside the state may be anything, and is not written.
                _, dtype, data = leaves.dissect(array)
                on_host = isinstance(array, np.ndarray) or array.is_cpu
                self._saved.append((array, dtype, data.copy() if on_host else data))

    def load(self) -> None:
        """Hands the module its state, as that now stands."""
        self._state.update({key: self._plain[plain_key(self.module, key)] for key in self._state})
        frozen = any(tensor.is_inference() for tensor in self._live)
        with sys.modules["torch"].inference_mode() if frozen else contextlib.nullcontext():
            self.module.load_state_dict(self._state)

    def restore(self) -> None:
        for path, leaf, holder in self.slots:
            if not leaves.is_array(leaf) and isinstance(holder, MutableMapping | MutableSequence):
                holder[path[-1]] = leaf
        self._restore_arrays()
        with contextlib.suppress(Exception):  # A module that refuses its own state has still been given all of it.
            self.load()
        self._restore_arrays()  # A hook's copies may have fewer bits than the tensors that they stand for.

    def _restore_arrays(self) -> None:
        for target, dtype, data in self._saved:
            if isinstance(target, np.ndarray) or (target.is_cpu and not (target.is_conj() or target.is_neg())):
                leaves.dissect(target)[2][...] = data
            else:
                write_tensor(target, leaves.to_tensor(dtype, data))


def indirect(module: Any, state: dict[str, Any], plain: dict[str, Any]) -> Indirect | None:
    """None for a module whose state is just its own tensors, and which has no hook to run after a load."""
    live, hooked = [], False
    for each in module.modules():
        live += each._parameters.values()
        live += each._buffers.values()
        hooked = hooked or bool(each._load_state_dict_post_hooks)
    live = [tensor for tensor in live if tensor is not None]
    if not hooked and set(map(id, live)).issuperset(map(id, state.values())):
        return None
    return Indirect(module, state, plain, live)
