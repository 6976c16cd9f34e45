"""Pairs the paths of a target with those of some weights, which may be spelled otherwise.

Nested keys match dotted ones, and wrappers' prefixes are left out. A state dict cannot tell DDP's "module" from a
layer of that name, so the closest spelling wins, and a name that two paths share matches nothing.
"""

import collections
from collections.abc import Callable, Collection

from tensorbroker.client.weights.state_dict import WRAPPERS
from tensorbroker.wire.tree import Path, dotted

_PRIVATE = frozenset(WRAPPERS.values()) - {"module"}


def _exact(path: Path) -> object:
    return path


def _parts(path: Path, *, without: Collection[str] = _PRIVATE) -> list[str]:
    *owners, last = dotted(path).split(".")
    return [*(part for part in owners if part not in without), last]


def _unwrapped(path: Path) -> object:
    return tuple(_parts(path))


def _outside_ddp(path: Path) -> object:
    """Without the first "module", which is DDP's if it wraps a whole model."""
    parts = _parts(path)
    if "module" in parts[:-1]:
        parts.remove("module")
    return tuple(parts)


def bare(path: Path) -> str:
    """The dotted name, without anything that may be a wrapper's."""
    return ".".join(_parts(path, without=set(WRAPPERS.values())))


_Spelling = Callable[[Path], object]
_SPELLINGS: list[tuple[_Spelling, _Spelling]] = [
    (_exact, _exact),
    (dotted, dotted),
    (_unwrapped, _unwrapped),
    (_unwrapped, _outside_ddp),
    (_outside_ddp, _unwrapped),
    (bare, bare),
]


def match(targets: Collection[Path], sources: Collection[Path]) -> dict[Path, Path]:
    """The source of each target that has one. A spelling that pairs them all comes before any mixture of spellings."""
    for spellings in _SPELLINGS if len(targets) == len(sources) else ():
        if len(pairs := _pairs(targets, sources, *spellings)) == len(targets):
            return pairs
    pairs = {}
    for spellings in _SPELLINGS:
        taken = set(pairs.values())
        left = [path for path in targets if path not in pairs], [path for path in sources if path not in taken]
        if not all(left):
            break
        pairs |= _pairs(*left, *spellings)
    return pairs


def _pairs(targets: Collection[Path], sources: Collection[Path], one: _Spelling, other: _Spelling) -> dict[Path, Path]:
    named = _by_name(sources, other)
    return {path: named[name] for name, path in _by_name(targets, one).items() if name in named}


def _by_name(paths: Collection[Path], spell: _Spelling) -> dict[object, Path]:
    names = list(map(spell, paths))
    counts = collections.Counter(names)
    return {name: path for name, path in zip(names, paths, strict=True) if counts[name] == 1}
