"""Branches with named fields: named tuples, dataclasses and TensorDicts.

A named tuple travels as a tuple. The names of all those in a tree go beside it, as msgpack: `[[name, fields, paths],
...]`. The receiver makes a class of its own from them, so nothing of the sender's is imported.
"""

import collections
import dataclasses
import functools
import keyword
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import header

Classes = dict[Any, Any]
"""The named tuples of a tree. Each key of a branch leads to those below it, and None to the branch's own class."""

_named_tuple: Any = collections.namedtuple  # A type checker would want the fields to be literals.


def is_named_tuple(node: Any) -> bool:
    return type(node) is not tuple and isinstance(node, tuple) and bool(fields_of(node))


def fields_of(node: Any) -> tuple[str, ...]:
    """Those of `namedtuple`, and of the tuples that C makes, such as the result of `torch.max`."""
    return tuple(getattr(node, "__match_args__", ())) if hasattr(node, "_make") or hasattr(node, "n_fields") else ()


def pack_names(found: Iterable[tuple[tuple[Any, ...], Any]]) -> bytes:
    """The names of some named tuples, each given with its path."""
    paths = collections.defaultdict(list)
    for path, node in found:
        paths[type(node).__name__, fields_of(node)].append([_plain_key(key) for key in path])
    return header.dumps([(*names, each) for names, each in paths.items()])


def _plain_key(key: Any) -> str | int:
    return key if isinstance(key, str) else int(key)


@functools.lru_cache(maxsize=64)
def classes_in(names: bytes) -> Classes:
    """The mirror of `pack_names`. Names that make no sense leave the tuples plain, since the data is whole without."""
    root: Classes = {}
    try:
        for name, fields, paths in header.loads(names, "the names"):
            for path in paths:
                node = root
                for key in path:
                    node = node.setdefault(_plain_key(key), {})
                node[None] = _class_for(name, tuple(fields))
    except (ValueError, TypeError, OverflowError, AttributeError):
        return {}
    return root


@functools.lru_cache(maxsize=256)
def _class_for(name: str, fields: tuple[str, ...]) -> Any:
    is_usable = name.isidentifier() and not keyword.iskeyword(name)
    made = _named_tuple(name if is_usable else "Record", fields, rename=True)
    made.__reduce__ = lambda self: (record, (name, fields, tuple(self)))
    return made


def record(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """A named tuple. Users' pickles refer to this function, so it must keep its name and its place."""
    return _class_for(name, fields)._make(values)


class Fields(Mapping[str, Any]):
    """A dataclass, seen as a mapping."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.is_frozen = owner, owner.__dataclass_params__.frozen
        self._names = [field.name for field in dataclasses.fields(owner) if hasattr(owner, field.name)]

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return getattr(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self.owner, name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def is_tensordict(kind: type) -> bool:
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and bool(tensordict.is_tensor_collection(kind))


class Entries(Mapping[str, Any]):
    """A TensorDict, seen as a mapping. Its own length and iteration are those of its batch.

    It keeps a string that is the same for all its items only once. As a `batch`, it gives one for each.
    """

    def __init__(self, owner: Any, batch: bool = False) -> None:
        self.owner, self._batch, self._keys = owner, batch, list(owner.keys())
        if partial := _all_keys(owner).difference(self._keys):
            raise _uneven(min(partial))

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        tensordict = sys.modules["tensordict"]
        try:
            found = self.owner.get(key)
        except (RuntimeError, KeyError):
            raise _uneven(key) from None
        if self._batch and isinstance(found, str | bytes):  # A tensorclass has already unwrapped it.
            return np.full(tuple(self.owner.batch_size), found, object)
        if not tensordict.utils.is_non_tensor(found):
            return found
        return found.tolist() if self._batch or isinstance(found, tensordict.NonTensorStack) else found.data

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _all_keys(owner: Any) -> set[str]:
    """A lazy stack's own keys are only those that all its parts share."""
    if isinstance(owner, sys.modules["tensordict"].LazyStackedTensorDict):
        return {key for part in owner.tensordicts for key in _all_keys(part)}
    return set(owner.keys())


def _uneven(key: str) -> Invalid:
    return Invalid(
        f"the parts of a lazy stack differ in {quote(key)}; send each part by itself. "
        "A table takes them through a stream, if it is made with ragged= for a length that varies"
    )
