"""How a snapshot hears that its resource is changing. With no snapshot under way, a change loops over an empty tuple.

A watcher must not raise, and must not change the resource. It may stop watching at any call.
"""

from collections.abc import Iterable
from typing import Any

from tensorbroker.wire import Array


class Watcher:
    def before_evict(self, first: int) -> None:
        """A table is about to overwrite its items before this one."""

    def before_update(self, numbers: Array) -> None:
        """These items of a table are about to get new masses."""

    def before_assign(self, numbers: Array, fields: Iterable[int]) -> None:
        """These fields of these items are about to be overwritten."""

    def after_default(self, numbers: Array) -> None:
        """These steps had no mass, and have taken the default."""

    def before_replace(self, keys: Iterable[str]) -> None:
        """A store is about to set or remove these keys."""

    def after_cut(self, first: Any, rest: Any) -> None:
        """A queue's run has become two."""

    def after_remove(self, run: Any) -> None:
        """A queue has let go of a run."""


class Watched:
    watchers: tuple[Watcher, ...] = ()
