"""Torch modules as trees, under the keys that they would have without DDP, `torch.compile` and the other wrappers."""

import sys
from typing import Any

from tensorbroker.wire.leaves import array_types
from tensorbroker.wire.records import is_tensordict
from tensorbroker.wire.tree import Path, as_branch, find_arrays, map_leaves

# A wrapper is known by the name of a class among the module's bases, so that nothing has to be imported.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


def is_module(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module) and not is_tensordict(type(thing))


def around_modules(node: Any) -> Any:
    """A `branch_of` for which a module is a leaf."""
    return None if is_module(node) else as_branch(node)


def as_tree(source: Any) -> Any:
    """The source with each module replaced by its state. The tensors are still the live ones."""
    if array_types().issuperset(map(type, find_arrays(source, is_module))):
        return source
    return map_leaves(_state_of, source, around_modules)


def _state_of(path: Path, leaf: Any) -> Any:
    return plain_state(leaf, leaf.state_dict(keep_vars=True)) if is_module(leaf) else leaf


def plain_state(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {plain_key(module, key) if "module." in key or "_orig_mod." in key else key: state[key] for key in state}


def plain_key(module: Any, key: str) -> str:
    """Wrappers are told by their type, at any depth, since a user's own layer may well be called "module"."""
    kept = []
    for part in key.split("."):
        while (inner := _wrapped(module)) and part != inner and part not in module._modules:
            module = module._modules.get(inner)  # This wrapper leaves its own name out of its state.
        if part != inner:
            kept.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(kept)


def _wrapped(module: Any) -> str | None:
    """The name under which a wrapper holds its module."""
    bases = (base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch."))
    return next(filter(None, map(WRAPPERS.get, bases)), None)
