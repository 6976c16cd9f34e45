"""Torch modules as trees, under the keys that they would have without DDP, DataParallel or `torch.compile`."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbroker.wire.limits import DEEPEST

# By the name of a class among the module's bases, so that nothing has to be imported to ask.
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


def is_module(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module)


def as_tree(source: Any, depth: int = 0) -> Any:
    """The source with each module replaced by its state. The tensors are still the live ones."""
    if type(source) is np.ndarray:
        return source
    if is_module(source):
        return {plain_key(source, key): entry for key, entry in source.state_dict(keep_vars=True).items()}
    if depth < DEEPEST and isinstance(source, Mapping):
        return {key: as_tree(child, depth + 1) for key, child in source.items()}
    if depth < DEEPEST and isinstance(source, list | tuple):
        children = [as_tree(child, depth + 1) for child in source]
        return children if isinstance(source, list) else tuple(children)
    return source


def plain_key(module: Any, key: str) -> str:
    """Wrappers are told by their type, at any depth, since a user's own layer may well be called "module"."""
    if "module." not in key and "_orig_mod." not in key:
        return key
    kept = []
    for part in key.split("."):
        bases = (base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch."))
        if part not in map(_WRAPPERS.get, bases):
            kept.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(kept)
