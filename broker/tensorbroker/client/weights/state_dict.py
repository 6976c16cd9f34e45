"""Torch modules as trees, under the keys that they would have without DDP, DataParallel or `torch.compile`."""

import sys
from typing import Any

from tensorbroker.wire.leaves import array_types
from tensorbroker.wire.tree import Path, as_branch, find_arrays, map_leaves

# A wrapper is known by the name of a class among the module's bases, so that nothing has to be imported.
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


def is_module(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module)


def as_tree(source: Any) -> Any:
    """The source with each module replaced by its state. The tensors are still the live ones."""
    if array_types().issuperset(map(type, find_arrays(source, is_module))):
        return source
    return map_leaves(_state_of, source, lambda node: None if is_module(node) else as_branch(node))


def _state_of(path: Path, leaf: Any) -> Any:
    return plain_state(leaf, leaf.state_dict(keep_vars=True)) if is_module(leaf) else leaf


def plain_state(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {plain_key(module, key) if "module." in key or "_orig_mod." in key else key: state[key] for key in state}


def plain_key(module: Any, key: str) -> str:
    """Wrappers are told by their type, at any depth, since a user's own layer may well be called "module"."""
    kept = []
    for part in key.split("."):
        bases = (base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch."))
        if part not in map(_WRAPPERS.get, bases):
            kept.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(kept)
