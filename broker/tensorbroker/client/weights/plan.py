"""Remembers where a load wrote each leaf, so that the next load into that target need not pair and check them again.

A plan holds while the weights have the same layout, and the target the same outline: all that a load has looked at.
It keeps no part of the target alive.
"""

import sys
from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tensorbroker.client.weights.destination import Destination, Stored
from tensorbroker.client.weights.overlap import conflicts, plainly_apart
from tensorbroker.client.weights.state_dict import is_module
from tensorbroker.wire import Array, Value, leaves
from tensorbroker.wire.dtypes import EXOTIC

_OWN_CODE = (  # A module that has any of these attributes of its own takes part in making or loading its state.
    *("state_dict", "_save_to_state_dict", "_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class _UnusualError(Exception):
    """The target has a part that could change without a trace in its outline."""


class _Survey:
    """A target's outline, and its arrays in order."""

    def __init__(self, target: Any) -> None:
        self.outline: list[Any] = []
        self.arrays: list[Any] = []
        self._plain_types = leaves.array_types()
        self._add([target])

    def _add(self, nodes: Collection[Any]) -> None:
        outline, arrays = self.outline, self.arrays
        for node in nodes:
            if (kind := type(node)) is np.ndarray:
                outline.append((id(node), node.dtype, node.shape, node.strides, node.flags.writeable))
                arrays.append(node)
            elif kind in self._plain_types:
                place = node.device, node.data_ptr(), node.stride(), node.is_conj(), node.is_neg()
                outline.append((id(node), node.dtype, node.shape, place))
                arrays.append(node)
            elif node is None:
                outline.append(None)
            elif kind is dict or kind is OrderedDict:
                outline.append((kind, *node))
                self._add(node.values())
            elif kind is list or kind is tuple:
                outline.append((kind, len(node)))
                self._add(node)
            else:
                self._add_module(node)

    def _add_module(self, module: Any) -> None:
        if not is_module(module):
            raise _UnusualError
        kind, own, base = type(module), vars(module), sys.modules["torch"].nn.Module
        if (
            kind.state_dict is not base.state_dict
            or kind._save_to_state_dict is not base._save_to_state_dict
            or kind.get_extra_state is not base.get_extra_state
            or not isinstance(own.get("_parameters"), dict)  # A scripted module keeps them elsewhere.
            or any(map(own.get, _OWN_CODE))
        ):
            raise _UnusualError
        parts = {**own["_parameters"], **own["_buffers"], **own["_modules"]}
        for name in own["_non_persistent_buffers_set"]:
            parts.pop(name, None)
        self.outline.append((kind, *parts))
        self._add(parts.values())


def _survey(target: Any) -> _Survey | None:
    try:
        return _Survey(target)
    except (_UnusualError, RuntimeError):  # A sparse or a nested tensor has no address or strides to give.
        return None


class Plan(NamedTuple):
    layout: bytes
    strict: bool
    outline: list[Any]
    writes: list[tuple[int, Stored, str, bool]]  # Each is a `Destination`, with its array's index and if it has a view.
    are_apart: bool  # Otherwise some arrays may share memory, and only the weights' values tell whether they fit.

    @classmethod
    def of(cls, target: Any, destinations: list[Destination], layout: bytes, strict: bool) -> "Plan | None":
        """The plan of a load that wrote nothing but these, if another could do the same."""
        if (survey := _survey(target)) is None:
            return None
        indices = {id(array): index for index, array in enumerate(survey.arrays)}
        if any(source.own is not None or id(array) not in indices for array, source, _, _ in destinations):
            return None
        writes = [(indices[id(array)], source, dtype, view is not None) for array, source, dtype, view in destinations]
        return cls(layout, strict, survey.outline, writes, plainly_apart(destinations))

    def destinations(self, target: Any, value: Value, strict: bool) -> list[Destination] | None:
        """Where these weights go, or None if the plan no longer holds."""
        survey = _survey(target) if (value.layout, strict) == (self.layout, self.strict) else None
        if survey is None or survey.outline != self.outline:
            return None
        arrays = survey.arrays
        found = [
            (arrays[index], source, dtype, _view_of(arrays[index], dtype) if has_view else None)
            for index, source, dtype, has_view in self.writes
        ]
        return found if self.are_apart or not conflicts(found, value) else None


def _view_of(array: Any, dtype: str) -> Array:
    if dtype in EXOTIC:
        return leaves.dissect(array)[2]
    view: Array = array if type(array) is np.ndarray else array.detach().numpy()
    return view
